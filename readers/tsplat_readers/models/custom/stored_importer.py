"""Runs a custom reader's stored source, isolated from same-named modules on `sys.path` and in `sys.modules`."""

import builtins
import importlib
import importlib.util
import linecache
import sys
import threading
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from tsplat.errors import TsplatError
from tsplat_readers.models.custom.local_modules import (
    READER_PACKAGE,
    find_local_module,
    get_module_path,
    get_package_path,
)


class StoredImporter:
    """Gives the stored modules a private `__import__`, so that imports inside functions resolve to them too.

    Args:
        namespace: A prefix for the modules' names that is unique to this version of the code.
        sources: Source text by relative path, from `collect_modules`.
    """

    def __init__(self, namespace: str, sources: Mapping[str, str]) -> None:
        self._namespace = namespace
        self._sources = {get_package_path(READER_PACKAGE): "", **sources}
        self._modules: dict[str, ModuleType] = {}
        self._lock = threading.RLock()
        self._builtins = vars(builtins) | {"__import__": self._run_import_statement}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(import_module=self._import_module, __getattr__=importlib.__getattribute__)

    def run_reader_file(self, source: str) -> ModuleType:
        """Execute the reader's own file and return it as a module."""
        module = self._create_module(self._namespace, READER_PACKAGE, "reader.py")
        self._execute_module(module, source)
        return module

    def _create_module(self, qualified_name: str, package: str, path: str) -> ModuleType:
        module = ModuleType(qualified_name)
        vars(module).update(
            __builtins__=self._builtins,
            __package__=f"{self._namespace}.{package}" if package else "",
            __file__=f"{self._namespace}/{path}",
        )
        # Dataclasses and `inspect` look a class's module up by name.
        sys.modules[qualified_name] = module
        return module

    def _execute_module(self, module: ModuleType, source: str) -> None:
        filename = str(module.__file__)
        # Tracebacks and `inspect.getsource` read this entry. With no modification time it never expires.
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec"), vars(module))

    def _is_stored(self, name: str) -> bool:
        return get_module_path(name) in self._sources or get_package_path(name) in self._sources

    def _load_module(self, name: str) -> ModuleType:
        with self._lock:
            parent_name, _, child = name.rpartition(".")
            # Loading the parent can load this module.
            parent = self._load_module(parent_name) if parent_name else None
            if name in self._modules:
                return self._modules[name]
            if not self._is_stored(name):
                raise ModuleNotFoundError(f"No module named {name!r} is stored with this reader", name=name)
            is_package = get_package_path(name) in self._sources
            path = get_package_path(name) if is_package else get_module_path(name)
            module = self._create_module(f"{self._namespace}.{name}", name if is_package else parent_name, path)
            if is_package:
                module.__path__ = []
            self._modules[name] = module
            try:
                self._execute_module(module, self._sources[path])
            except BaseException:
                del self._modules[name]
                raise
            if parent:
                setattr(parent, child, module)
            return module

    def _resolve_name(self, name: str, package: str | None) -> str:
        """Return the absolute name of a possibly relative import, without the namespace prefix."""
        prefix = f"{self._namespace}."
        return importlib.util.resolve_name(name, (package or "").removeprefix(prefix)).removeprefix(prefix)

    def _run_import_statement(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Import `name` and return the module, as `builtins.__import__` does. Stored modules take precedence."""
        name = self._resolve_name("." * level + name, (globals or {}).get("__package__"))
        top_level = name.partition(".")[0]
        if not self._is_stored(top_level):
            module = builtins.__import__(name, globals, locals, fromlist or ())
            return self._importlib if module is importlib else module
        module = self._load_module(name)
        if not fromlist:
            return self._load_module(top_level)
        for attribute in getattr(module, "__all__", ()) if "*" in fromlist else fromlist:
            if attribute not in vars(module) and self._is_stored(f"{name}.{attribute}"):
                self._load_module(f"{name}.{attribute}")
        return module

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        """Return the module `name`, as `importlib.import_module` does.

        Raises `TsplatError` if it is a local module that was not stored.
        """
        name = self._resolve_name(name, package)
        top_level = name.partition(".")[0]
        if self._is_stored(top_level):
            return self._load_module(name)
        if find_local_module(top_level):
            raise TsplatError(
                f"The reader imports the local module {name!r} by a computed name, so it is not stored with the run. "
                f"Add `import {name}` to the reader's file."
            )
        return importlib.import_module(name)
