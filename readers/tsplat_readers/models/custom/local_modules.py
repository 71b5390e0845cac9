"""Finds the source of the modules that a custom reader imports from outside the installed libraries."""

import ast
import importlib
import importlib.metadata
import importlib.util
import sys
import tokenize
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from tsplat.errors import TsplatError

READER_PACKAGE = "_reader_package"
"""The package name of the reader's own directory, against which its relative imports resolve."""

# The reader shares these with the process that runs it, even where they are installed in editable mode.
_SHARED_PACKAGES = {"__main__", "numpy", "torch", "transformers", "tsplat", "tsplat_jobs", "tsplat_readers"}
_LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}


def read_source(path: str | Path) -> str:
    """Return the text of a Python file. Raises `TsplatError` if it cannot be read or decoded."""
    try:
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        raise TsplatError(f"Cannot read {path}: {error}") from error


def collect_modules(source: str, directory: Path) -> dict[str, str]:
    """Return the source of each local module that `source` imports, transitively, without running any of them.

    Args:
        source: The text of the reader's file.
        directory: That file's directory, which is searched before `sys.path`.

    Returns:
        Source text by path relative to the import root, such as "layers/__init__.py", sorted by path.

    Raises:
        TsplatError: A local module cannot be read, or has no Python source.
    """
    importlib.invalidate_caches()
    modules: dict[str, str] = {}
    # The directories that hold each visited module's submodules; empty unless it is a local package.
    search_paths = {READER_PACKAGE: [str(directory)]}

    def visit_module(name: str) -> None:
        if name in search_paths:
            return
        parent, _, child = name.rpartition(".")
        if child == "*":
            for exported_name in _list_exported_names(modules.get(get_package_path(parent), "")):
                visit_module(f"{parent}.{exported_name}")
            return
        if parent:
            visit_module(parent)
            spec = PathFinder.find_spec(child, search_paths[parent])
        else:
            spec = find_local_module(name, directory)
        search_paths[name] = list(spec.submodule_search_locations or []) if spec else []
        if spec is None:
            return
        if spec.origin and not spec.origin.endswith(".py"):
            raise TsplatError(
                f"The reader imports {name} from {spec.origin}, which is not Python source and cannot be stored "
                "with a run. Install it as a library (not in editable mode) on every node."
            )
        is_package = bool(search_paths[name])
        text = read_source(spec.origin) if spec.origin else ""
        modules[get_package_path(name) if is_package else get_module_path(name)] = text
        for imported_name in _list_imports(text, name if is_package else parent):
            visit_module(imported_name)

    for imported_name in _list_imports(source, READER_PACKAGE):
        visit_module(imported_name)
    return dict(sorted(modules.items()))


def get_module_path(name: str) -> str:
    """Return the key in `collect_modules`' result for the plain module `name`."""
    return name.replace(".", "/") + ".py"


def get_package_path(name: str) -> str:
    """Return the key in `collect_modules`' result for the package `name`."""
    return get_module_path(f"{name}.__init__")


def find_local_module(name: str, *directories: Path) -> ModuleSpec | None:
    """Find the top-level module `name` in `directories` or on `sys.path`. None if it is installed or missing."""
    if name in sys.stdlib_module_names or name in _SHARED_PACKAGES:
        return None
    spec = PathFinder.find_spec(name, [*map(str, directories), *sys.path]) or _find_with_import_hooks(name)
    if spec is None:
        return None
    paths = [spec.origin] if spec.has_location and spec.origin else spec.submodule_search_locations or []
    if not paths or any(_is_installed(Path(path).absolute(), spec) for path in paths):
        return None
    return spec


def _find_with_import_hooks(name: str) -> ModuleSpec | None:
    """Return the spec of an editable install or of a module imported from a former `sys.path` entry, or None."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    return importlib.util.find_spec(name)


def _is_installed(path: Path, spec: ModuleSpec) -> bool:
    if _LIBRARY_DIRECTORIES & set(path.parts):
        return True
    # `pip install --target` writes to any directory, and lists the files in a RECORD there.
    root = path.parents[1] if spec.origin and spec.submodule_search_locations else path.parent
    distributions = map(importlib.metadata.PathDistribution, root.glob("*.dist-info"))
    return any(root / file == path for distribution in distributions for file in distribution.files or [])


def _walk_source(source: str) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(source))
    except SyntaxError:
        # Reported with its file name if the module is ever imported.
        return iter([])


def _list_imports(source: str, package: str) -> Iterator[str]:
    """Yield the absolute name of each import in `source`, at any nesting depth. Some names may be attributes."""
    for node in _walk_source(source):
        match node:
            case ast.Import(names=aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level):
                base = "." * level + (module or "")
                names = [base, *(base + "." * bool(module) + alias.name for alias in aliases)]
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                names = [name]
            case _:
                continue
        for name in filter(None, names):
            try:
                yield importlib.util.resolve_name(name, package)
            except ImportError:
                # A relative import beyond the top-level package fails in the same way when it runs.
                continue


def _list_exported_names(source: str) -> Iterator[str]:
    """Yield the literal entries of `__all__`, which `from package import *` may load as submodules."""
    for node in _walk_source(source):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            descendants = list(ast.walk(node))
            if any(isinstance(descendant, ast.Name) and descendant.id == "__all__" for descendant in descendants):
                constants = (descendant.value for descendant in descendants if isinstance(descendant, ast.Constant))
                yield from (value for value in constants if isinstance(value, str) and value.isidentifier())
