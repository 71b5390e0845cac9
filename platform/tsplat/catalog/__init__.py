"""The catalog: immutable Parquet files, and DuckDB views that are created over them on connecting.

There is no database file to lock, so any number of jobs and notebooks can work at once.
"""

from __future__ import annotations

import glob
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from tsplat.catalog.compaction import compact_table, list_query_files
from tsplat.catalog.parquet import CHECKSUM_LENGTH
from tsplat.catalog.records import BULK_ROW_TYPES, RECORD_TYPES, Record
from tsplat.catalog.schema import TABLES, select_no_rows
from tsplat.catalog.table import TableFiles
from tsplat.catalog.views import MATERIALIZED_VIEWS, VIEWS
from tsplat.errors import CorruptFileError, TsplatError
from tsplat.io.hashing import make_unique_name
from tsplat.io.provenance import collect_provenance, get_utc_now
from tsplat.io.storage import Storage

if TYPE_CHECKING:
    import duckdb

Row = dict[str, Any]

WORKSPACE_FORMAT = 2
FORMAT_FILE = "tsplat.json"


def quote_literal(text: str) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


@dataclass(frozen=True)
class Catalog:
    storage: Storage

    def get_files(self, table: str) -> TableFiles:
        return TableFiles(self.storage, table)

    def create(self) -> None:
        # DuckDB rejects a pattern that matches no file, so each table starts with a file that has no rows.
        for table, schema in TABLES.items():
            self.get_files(table).write("0", schema.empty_table())
        self._write_format()

    def read_format(self) -> int:
        """Return the workspace's format. Raises if it is newer than `WORKSPACE_FORMAT`, or unreadable."""
        url = f"{self.storage.url}/{FORMAT_FILE}"
        try:
            stored_format = int(json.loads(self.storage.read_bytes(FORMAT_FILE))["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptFileError(f'{url} is corrupt: expected {{"format": {WORKSPACE_FORMAT}}}.') from error
        if stored_format > WORKSPACE_FORMAT:
            raise TsplatError(
                f"{url} has workspace format {stored_format}, and this tsplat reads up to {WORKSPACE_FORMAT}. "
                "Upgrade tsplat."
            )
        return stored_format

    def _write_format(self) -> None:
        self.storage.publish(FORMAT_FILE, json.dumps({"format": WORKSPACE_FORMAT}).encode())

    def upgrade(self) -> None:
        """Migrate to the current format, by adding the replicas that are missing. No record changes."""
        for table in TABLES:
            # Queries report a corrupt file. It must not prevent the replication of the other tables.
            with suppress(CorruptFileError):
                self.get_files(table).add_missing_replicas()
        if self.read_format() < WORKSPACE_FORMAT:
            self._write_format()

    def publish(
        self,
        records: Sequence[Record],
        *,
        supersedes: Iterable[str] = (),
        bulk: tuple[str, pa.Table] | None = None,
    ) -> None:
        """Add records of one type atomically, as one file.

        Args:
            records: Those without a `record_id` share a new one, and those without provenance get this process's.
            supersedes: The ids of records in the same table that these replace.
            bulk: The name and rows of a bulk table. Views show those rows only through these records.
        """
        defaults = {"record_id": make_unique_name(), **collect_provenance(get_utc_now())}
        superseded_ids = list(supersedes)
        rows = []
        for record in records:
            default_values = {name: value for name, value in defaults.items() if getattr(record, name) is None}
            rows.append(vars(record) | default_values | {"supersedes": [*record.supersedes, *superseded_ids]})
        self._write_rows(records[0].TABLE, str(defaults["record_id"]), rows, bulk)

    def tombstone(self, record_type: type[Record], record_ids: Iterable[str]) -> None:
        """Supersede the records `record_ids` with an empty record."""
        record_id = make_unique_name()
        row = {"record_id": record_id, "supersedes": list(record_ids), **collect_provenance(get_utc_now())}
        self._write_rows(record_type.TABLE, record_id, [row])

    def _write_rows(self, table: str, name: str, rows: list[Row], bulk: tuple[str, pa.Table] | None = None) -> None:
        # Arrow checks each value's type, before anything is written.
        record_rows = pa.Table.from_pylist(rows, TABLES[table])
        if self.read_format() < WORKSPACE_FORMAT:
            self.upgrade()
        if bulk:
            bulk_table, bulk_rows = bulk
            bulk_rows = bulk_rows.add_column(0, "record_id", pa.repeat(name, len(bulk_rows)))
            self.get_files(bulk_table).write(name, bulk_rows.cast(TABLES[bulk_table]))
        self.get_files(table).write(name, record_rows)

    def compact(self) -> None:
        """Upgrade the catalog and merge small record files into bundles. Jobs call this after publishing."""
        self.upgrade()
        for record_type in RECORD_TYPES:
            compact_table(self.get_files(record_type.TABLE))

    def read_bulk(self, table: str, record_id: str) -> pa.Table:
        """Return the bulk rows of one record. Raises `CorruptFileError`."""
        files = self.get_files(table)
        return files.read(record_id, files.list_checksums().get(record_id))

    def build_view_statements(self, query: str | None = None) -> dict[str, str]:
        """Return `CREATE` statements by name: for all live views, or for those that `query` needs, as they are now."""
        from tsplat.catalog.session import list_dependencies

        statements = {}
        for name in list_dependencies(query):
            if name in VIEWS:
                definition = VIEWS[name].replace("{root}", quote_literal(self.storage.url))
            else:
                stored_rows = self._select_current_files(name) if query else self._select_live_files(name)
                definition = f"{select_no_rows(name)} UNION ALL BY NAME {stored_rows}"
            relation_type = "TABLE" if query and name in MATERIALIZED_VIEWS else "VIEW"
            statements[name] = f"CREATE OR REPLACE {relation_type} {name} AS {definition};"
        return statements

    def _select_current_files(self, table: str) -> str:
        # The paths are local, since DuckDB would send several sequential requests for each remote file.
        return _select_parquet(map(glob.escape, list_query_files(self.get_files(table))))

    def _select_live_files(self, table: str) -> str:
        """Return a query over the current and future files of `table`, which verifies their checksums in SQL."""
        files = self.get_files(table)
        pattern, replica_pattern = (
            glob.escape(f"{self.storage.url}/{directory}") + "/*.parquet"
            for directory in (files.directory, files.replica_directory)
        )
        return f"""{_select_parquet([pattern])} WHERE (
            SELECT count(error('Catalog file ' || filename || ' is corrupt. Run `tsplat verify --repair`.')) = 0
            FROM read_blob({quote_literal(pattern)}) JOIN glob({quote_literal(replica_pattern)})
            ON split_part(parse_filename(filename), '.', 1) = split_part(parse_filename(file), '.', 1)
            WHERE sha256(content)[:{CHECKSUM_LENGTH}] != split_part(parse_filename(file), '.', 2))"""

    def connect(self, query: str | None = None) -> duckdb.DuckDBPyConnection:
        """Return a connection with all live views, or with those that `query` needs. Raises `CorruptFileError`."""
        from tsplat.catalog.session import Session

        if query is None:
            # DuckDB reads footers before a view's own check runs, and its errors do not always name the file.
            for record_type in RECORD_TYPES:
                files = self.get_files(record_type.TABLE)
                files.get_local_paths(files.list_checksums())
            for row_type in BULK_ROW_TYPES:
                self.get_files(row_type.TABLE).require_all_present()
        return Session(self.storage).open_cursor(self.build_view_statements(query))

    def query(self, sql: str, *parameters: object) -> pa.Table:
        """Run `sql` over the views. Raises `TsplatError` for an invalid query or a corrupt file."""
        import duckdb

        from tsplat.catalog.session import Session, get_thread_session

        try:
            session = get_thread_session(self.storage.url)
            if not session.is_read_only(sql):
                session = Session(self.storage)
            with session.open_cursor(self.build_view_statements(sql)) as connection:
                result = connection.sql(sql, params=parameters or None)
                return pa.table({}) if result is None else result.to_arrow_table()
        except duckdb.Error as error:
            hint = "\n`SHOW TABLES` lists the views." if isinstance(error, duckdb.CatalogException) else ""
            raise TsplatError(f"{error}{hint}") from error

    def query_rows(self, sql: str, *parameters: object) -> list[Row]:
        return list(self.query(sql, *parameters).to_pylist())

    def select[RowType](self, row_type: type[RowType], sql: str, *parameters: object) -> list[RowType]:
        """Run `sql`, and return its rows as instances of the dataclass `row_type`. Other columns are dropped."""
        table = self.query(sql, *parameters)
        names = [field.name for field in fields(cast(Any, row_type)) if field.name in table.column_names]
        return [row_type(**row) for row in table.select(names).to_pylist()]


def _select_parquet(patterns: Iterable[str]) -> str:
    paths = ", ".join(map(quote_literal, patterns))
    return f"FROM read_parquet([{paths}], hive_partitioning = false, union_by_name = true)"
