"""Finds corrupt and missing catalog files, and repairs them."""

from collections.abc import Iterator
from dataclasses import dataclass

from tsplat.catalog import Catalog
from tsplat.catalog.compaction import list_bundles
from tsplat.catalog.records import EvaluationRecord, ItemRow, ScoreRow, SplitRecord
from tsplat.catalog.schema import TABLES
from tsplat.catalog.table import TableFiles, parse_checksum
from tsplat.errors import CorruptFileError

_SOURCE_TABLES = (SplitRecord.TABLE, ItemRow.TABLE)
"""No job can recompute these, and without one an earlier version of its dataset would become current."""


@dataclass(frozen=True)
class Corruption:
    """One corrupt or missing file."""

    message: str
    """Names the file, and describes any repair."""
    repaired: bool = False


def verify_catalog(catalog: Catalog, repair: bool = False) -> list[Corruption]:
    """Verify every catalog file, replica and bundle, and return the corruptions.

    With `repair`, a file and its replica restore each other. A file with no intact copy moves to
    `catalog/quarantine`, so that the job that wrote it recomputes it.
    """
    corruptions: list[Corruption] = []
    # `TABLES` has the bulk tables last, so their records are readable by the time they need a tombstone.
    for table in TABLES:
        files = catalog.get_files(table)
        for name, checksum in files.list_checksums().items():
            corruptions += _verify_file(catalog, files, name, checksum, repair)
        for path, local_path in list_bundles(files).items():
            if local_path is None and parse_checksum(path)[1]:
                url = f"{catalog.storage.url}/{path}"
                corruptions.append(Corruption(f"Catalog file {url} is corrupt." + " Deleted it." * repair, repair))
            if local_path is None and repair:
                catalog.storage.delete([path])
    return corruptions


def _verify_file(
    catalog: Catalog, files: TableFiles, name: str, checksum: str | None, repair: bool
) -> Iterator[Corruption]:
    storage = files.storage
    paths = [files.get_path(name), *([files.get_replica_path(name, checksum)] if checksum else [])]
    intact_data, errors = None, {}
    for index, path in enumerate(paths):
        try:
            intact_data = files.read_bytes(name, checksum, replica=index > 0)
        except CorruptFileError as error:
            errors[path] = str(error)
    if not errors or not repair:
        yield from map(Corruption, errors.values())
    elif intact_data is not None:
        for path in errors:
            storage.publish(path, intact_data)
            yield Corruption(f"Restored {storage.url}/{path} from its copy.", repaired=True)
    elif files.table in _SOURCE_TABLES:
        urls = " and ".join(f"{storage.url}/{path}" for path in paths)
        yield Corruption(f"No intact copy of {urls}. Restore from a backup, or delete and ingest the dataset again.")
    else:
        if storage.exists(paths[0]):
            storage.publish(f"catalog/quarantine/{files.table}/{name}.parquet", storage.read_bytes(paths[0]))
        if files.table == ScoreRow.TABLE:
            catalog.tombstone(EvaluationRecord, [name])
        storage.delete(paths[::-1])
        yield Corruption(
            f"No intact copy of {storage.url}/{paths[0]}, so it is now in catalog/quarantine. "
            "Any record that it replaced is active again until you repeat the command that wrote it.",
            repaired=True,
        )
