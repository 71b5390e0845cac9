"""Reconstructs a Python file that defines a class, from the class object in a notebook or a script."""

import ast
import inspect
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from tsplat.errors import TsplatError


def build_class_source(reader_class: type) -> str:
    """Return source that binds `reader_class` to its own name.

    A class from a module is imported. A class from a notebook cell or a script is copied, along with the imports,
    functions, classes and literal constants that it uses.

    Raises:
        TsplatError: A definition's source is unavailable, or it uses a global variable that is not a literal.
    """
    statements: list[str] = []
    bound_names: set[str] = set()

    def bind_name(name: str, value: object) -> None:
        if name in bound_names:
            return
        bound_names.add(name)
        if statement := _format_import(name, value) or _format_constant(name, value):
            statements.append(statement)
        elif not isinstance(value, type | FunctionType):
            raise _make_source_error(reader_class, f"it uses the global variable {name!r}, which is not a literal")
        elif definition := _find_definition(value):
            source, namespace = definition
            for dependency in _list_global_names(symtable.symtable(source, "<definition>", "exec")):
                if dependency in namespace:
                    bind_name(dependency, namespace[dependency])
            statements.append(source if name == value.__name__ else f"{source}\n{name} = {value.__name__}")
        else:
            raise _make_source_error(reader_class, f"the source of {value.__qualname__} is not available")

    bind_name(reader_class.__name__, reader_class)
    return "\n\n".join(statements) + "\n"


def _make_source_error(reader_class: type, reason: str) -> TsplatError:
    name = reader_class.__name__
    return TsplatError(
        f"Cannot store the code of {name}: {reason}. Define {name} at the top level of a .py file and import it. "
        "`load_state_dict(reader.state_dict())` copies the trained weights to an instance of the imported class."
    )


def _is_importable(module: ModuleType | None) -> bool:
    return module is not None and module.__name__ != "__main__" and module.__spec__ is not None


def _format_import(name: str, value: object) -> str | None:
    """Return the import statement that binds `value` to `name`, or None if there is none."""
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}" if _is_importable(value) else None
    module_name, attribute = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    module = sys.modules.get(module_name)
    if _is_importable(module) and getattr(module, attribute, None) is value:
        return f"from {module_name} import {attribute} as {name}"
    return None


def _format_constant(name: str, value: object) -> str | None:
    with suppress(ValueError, SyntaxError):
        parsed_value = ast.literal_eval(repr(value))
        if type(parsed_value) is type(value) and parsed_value == value:
            return f"{name} = {value!r}"
    return None


def _find_definition(value: type | FunctionType) -> tuple[str, dict[str, Any]] | None:
    """Return the source of a top-level class or function and its global namespace, or None."""
    # `inspect` cannot locate a class in a notebook cell, but the code of each of its methods names the cell.
    for member in vars(value).values() if isinstance(value, type) else [value]:
        function = inspect.unwrap(member)
        if not isinstance(function, FunctionType):
            continue
        with suppress(OSError, SyntaxError):
            lines, _ = inspect.findsource(function)
            for node in ast.parse("".join(lines)).body:
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__qualname__:
                    first_line = min(part.lineno for part in (node, *node.decorator_list))
                    if first_line <= function.__code__.co_firstlineno <= (node.end_lineno or 0):
                        return "".join(lines[first_line - 1 : node.end_lineno]), function.__globals__
    return None


def _list_global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    """Yield the global names that `scope` and its nested scopes read."""
    for symbol in scope.get_symbols():
        if symbol.is_referenced() and symbol.is_global() and not symbol.get_name().startswith("__"):
            yield symbol.get_name()
    for child in scope.get_children():
        yield from _list_global_names(child)
