"""Compacts many small record files into bundles, since each opened file adds to a query's latency.

Bundles are redundant. Queries ignore one that fails its checksum, and read the records instead.
"""

import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from tsplat.catalog.parquet import compute_checksum, encode_table
from tsplat.catalog.table import Checksums, TableFiles, is_intact_copy, parse_checksum
from tsplat.io.hashing import make_unique_name

_MIN_FILE_COUNT = 32
_FILE_NAMES_KEY = b"tsplat.files"


def _get_directory(files: TableFiles) -> str:
    return f"catalog/bundles/{files.table}"


def list_bundles(files: TableFiles) -> dict[str, str | None]:
    """Map each bundle's path to its local copy, or to None if it fails its checksum or has none (format 1)."""
    paths = files.storage.list_files(_get_directory(files), ".parquet")
    bundles: dict[str, str | None] = {}
    for path, local_path in zip(paths, files.storage.get_local_paths(paths), strict=True):
        _, checksum = parse_checksum(path)
        bundles[path] = local_path if checksum and is_intact_copy(local_path, files.table, checksum) else None
    return bundles


def _select_bundles(files: TableFiles) -> tuple[list[str], Checksums]:
    """Return local paths of disjoint bundles, and the files that none of them holds."""
    unbundled_checksums, bundle_paths = files.list_checksums(), []
    for local_path in filter(None, list_bundles(files).values()):
        names = set(json.loads(pq.read_metadata(local_path).metadata[_FILE_NAMES_KEY]))
        # Two jobs may compact the same records at once.
        if names <= unbundled_checksums.keys():
            bundle_paths.append(local_path)
            for name in names:
                del unbundled_checksums[name]
    return bundle_paths, unbundled_checksums


def list_query_files(files: TableFiles) -> Sequence[str]:
    """Return the fewest local files that hold the table's rows, all checked. Raises `CorruptFileError`."""
    bundles, unbundled_checksums = _select_bundles(files)
    return [*bundles, *files.get_local_paths(unbundled_checksums)]


def compact_table(files: TableFiles) -> None:
    _, unbundled_checksums = _select_bundles(files)
    if len(unbundled_checksums) < _MIN_FILE_COUNT:
        return
    rows = pa.concat_tables([files.read(name, checksum) for name, checksum in unbundled_checksums.items()])
    data = encode_table(rows.combine_chunks(), {_FILE_NAMES_KEY: json.dumps(list(unbundled_checksums))})
    files.storage.publish(f"{_get_directory(files)}/{make_unique_name()}.{compute_checksum(data)}.parquet", data)
