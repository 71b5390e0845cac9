"""The hashes and tensor shapes of a checkpoint's weight files, obtained without loading or downloading them."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from tsplat.errors import TsplatError
from tsplat.io.hub import HubSnapshot, get_first_line

_HASH_PATTERN = re.compile("[0-9a-f]{64}")
"""Matches both a SHA-256 and a Xet hash."""
_CONCURRENT_DOWNLOADS = 8
"""The number of files that huggingface_hub downloads at once."""


@dataclass(frozen=True)
class WeightFile:
    """One file of a checkpoint, which may not be downloaded yet."""

    path: Path
    sha256: str
    byte_count: int
    snapshot: HubSnapshot | None
    """None for a file in a local model directory."""

    @property
    def legacy_hash(self) -> str:
        """The hash that tsplat 0.1.0 used instead of `sha256` in some states of the hub cache.

        That is the Xet hash of a file in the shared blob store, or the Git object id of a file that is not in LFS.
        """
        if _HASH_PATTERN.fullmatch(blob_name := self.path.resolve().name) and blob_name != self.sha256:
            return blob_name
        entry = self.snapshot.listing.get(self.path.name) if self.snapshot else None
        if entry is None:
            return self.sha256
        return entry.xet_hash or (entry.blob_id if blob_name == entry.blob_id else self.sha256)

    def read_tensor_shapes(self) -> dict[str, list[int]]:
        """Return each tensor's shape from the safetensors header. Raises `TsplatError` if the header is invalid."""
        from safetensors import SafetensorError, safe_open

        if self.snapshot and not self.path.exists():
            return self.snapshot.fetch_tensor_shapes(self.path.name)
        try:
            with safe_open(self.path, framework="numpy") as file:
                names = file.keys()
                return {name: file.get_slice(name).get_shape() for name in names}
        except SafetensorError as error:
            raise TsplatError(f"{self.path} is not a valid safetensors file: {get_first_line(error)}") from error


def find_weight_files(directory: Path, filename: str, snapshot: HubSnapshot | None) -> list[WeightFile]:
    """Return the shards that `filename`'s index lists, sorted by name, or the file `filename` if it has no index.

    The result is empty if any of those files is neither in `directory` nor in `snapshot`.
    """
    index_path = directory / f"{filename}.index.json"
    names = [filename]
    if index_path.exists():
        names = sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))
    with ThreadPoolExecutor() as pool:
        files = list(pool.map(lambda name: _describe_weight_file(directory, name, snapshot), names))
    return [file for file in files if file] if all(files) else []


def _describe_weight_file(directory: Path, filename: str, snapshot: HubSnapshot | None) -> WeightFile | None:
    path = directory / filename
    if not path.exists():
        if snapshot is None or (metadata := snapshot.fetch_file_metadata(filename)) is None:
            return None
        if metadata.etag and _HASH_PATTERN.fullmatch(metadata.etag):
            return WeightFile(path, metadata.etag, metadata.size or 0, snapshot)
        # The ETag is a SHA-256 only for files in LFS, and the hub accepts only small files outside LFS.
        snapshot.download_file(filename)
    return WeightFile(path, _read_sha256_from_link(path) or compute_sha256(path), path.stat().st_size, snapshot)


def _read_sha256_from_link(path: Path) -> str | None:
    """Return the SHA-256 in the hub cache's symlink from `path` to `blobs/<SHA-256>`, or None if there is none."""
    while path.is_symlink():
        path = path.parent / path.readlink()
        if path.parent.name == "blobs" and _HASH_PATTERN.fullmatch(path.name):
            return path.name
    return None


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_unused_tensors(name: str, tensor_names: Sequence[str]) -> str:
    """Return the error message for the checkpoint `name`, whose `tensor_names` would not be loaded."""
    return (
        f"{name} has {len(tensor_names)} tensors that its text model would ignore, such as "
        f"{', '.join(tensor_names[:3])}, so its states would be incorrect. Use a checkpoint whose tensors match its "
        "config.json; for a quantized model, use the unquantized checkpoint."
    )


def enumerate_legacy_hashes(files: Sequence[WeightFile]) -> Iterator[tuple[str, ...]]:
    """Yield the sequences of hashes, one hash for each of `files`, that tsplat 0.1.0 may have put in a weights id.

    It used the Xet hashes of the files downloaded at the time. Of the 2 ** len(files) subsets, this covers those that
    an interrupted download leaves: a prefix, and any subset of the next `_CONCURRENT_DOWNLOADS` files.
    """
    current_hashes = [file.sha256 for file in files]
    legacy_hashes = [file.legacy_hash for file in files]
    for start in range(max(1, len(files) - _CONCURRENT_DOWNLOADS + 1)):
        end = start + _CONCURRENT_DOWNLOADS
        for in_progress_hashes in product(
            *map(set, zip(current_hashes[start:end], legacy_hashes[start:end], strict=True))
        ):
            yield (*legacy_hashes[:start], *in_progress_hashes, *current_hashes[end:])
