"""An in-memory DuckDB database that keeps a workspace's views between queries."""

import re
import threading
from collections.abc import Mapping
from functools import cache, lru_cache

import duckdb

from tsplat.catalog.schema import TABLES
from tsplat.catalog.views import VIEWS
from tsplat.io.storage import Storage

_NAMES = [*TABLES, *VIEWS]
_INTROSPECTION = re.compile(r"\b(show|information_schema|duckdb_\w+|sqlite_\w+|pg_\w+|pragma)\b")


@cache
def _list_inputs(name: str) -> list[str]:
    words = set(re.findall(r"\w+", VIEWS.get(name, "")))
    return [input_name for input_name in _NAMES[: _NAMES.index(name)] if input_name in words]


def list_dependencies(query: str | None) -> list[str]:
    """Return the tables and views that `query` may read, in the order in which they must be created."""
    if not query or _INTROSPECTION.search(query.lower()):
        return _NAMES
    required_names = set(re.findall(r"\w+", query.lower()))
    for name in reversed(_NAMES):
        if name in required_names:
            required_names.update(_list_inputs(name))
    return [name for name in _NAMES if name in required_names]


class Session:
    """A DuckDB connection that recreates a view only if its statement or one of its inputs has changed."""

    def __init__(self, storage: Storage) -> None:
        self._connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        if not storage.is_local:
            self._connection.register_filesystem(storage.fs)
        self._signatures: dict[str, object] = {}

    def is_read_only(self, sql: str) -> bool:
        statements = self._connection.extract_statements(sql)
        return all(statement.type == duckdb.StatementType.SELECT for statement in statements)

    def open_cursor(self, statements: Mapping[str, str]) -> duckdb.DuckDBPyConnection:
        """Return a connection with the views that `statements` create. They are by name, and in dependency order."""
        cursor = self._connection.cursor()
        cursor.execute("SET enable_progress_bar = false")
        for name, statement in statements.items():
            signature = hash((statement, *(self._signatures[input_name] for input_name in _list_inputs(name))))
            if self._signatures.get(name) != signature:
                cursor.execute(statement)
                self._signatures[name] = signature
        return cursor


def get_thread_session(url: str) -> Session:
    """Return this thread's session for read-only queries on the workspace at `url`.

    Threads share no session, since one could replace a view between another's listing of the files and its query.
    """
    return _get_cached_session(url, threading.get_ident())


@lru_cache(maxsize=8)
def _get_cached_session(url: str, thread_id: int) -> Session:
    return Session(Storage(url))
