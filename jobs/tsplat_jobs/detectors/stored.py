"""Finds and verifies a trained detector's files, without importing torch."""

import json
import os
from pathlib import Path

from tsplat.catalog import Catalog, queries
from tsplat.catalog.records import RunRecord
from tsplat.errors import CorruptFileError, TsplatError
from tsplat.io.hashing import compute_crc32c
from tsplat.io.storage import Storage
from tsplat.workspace import Workspace, WorkspaceLike, open_workspace
from tsplat_readers.detector_format import WEIGHTS_FILE, decode_description, encode_detector, read_detector


def find_run(catalog: Catalog, run_id: str) -> RunRecord:
    """Return the trained run whose id starts with `run_id`. Raises `TsplatError` unless there is exactly one."""
    runs = queries.list_trained_runs(catalog, run_id)
    if len(runs) != 1:
        raise TsplatError(
            f"{run_id!r} names {len(runs)} trained runs; baselines such as likelihood are not trained. "
            "`tsplat status` lists the run ids."
        )
    return runs[0]


def read_detector_files(storage: Storage, record: RunRecord) -> dict[str, bytes]:
    """Return a run's files by name. Raises `CorruptFileError` if one does not match the record."""
    files = {}
    for name, (size, checksum) in json.loads(record.files or "{}").items():
        path = f"{record.path}/{name}"
        files[name] = storage.read_bytes(path) if storage.exists(path) else b""
        if (len(files[name]), compute_crc32c(files[name])) != (size, checksum):
            raise CorruptFileError(
                f"{storage.url}/{path} is missing or corrupt. After `tsplat verify --repair`, the grid trains it again."
            )
    return files


def load_run_detector(workspace: Workspace, run_id: str) -> dict[str, bytes]:
    """Return the files of the trained run whose id starts with `run_id`, converted to the current format.

    Raises:
        TsplatError: `run_id` does not name exactly one trained run, or a file is missing or corrupt.
    """
    record = find_run(workspace.catalog, run_id)
    files = read_detector_files(workspace.storage, record)
    description = decode_description(files)
    completion = description.get("completion")
    if completion is None:
        completion = queries.get_donor_completion(workspace.catalog, record.donor_versions)
    return encode_detector(
        description["design"], description["cache"], completion, files[WEIGHTS_FILE], record.step_threshold
    )


def load_detector_files(detector: str | os.PathLike[str], workspace: WorkspaceLike) -> dict[str, bytes]:
    """Return the files of an exported directory, or else of the run in `workspace` whose id starts with `detector`."""
    if Path(detector).is_dir():
        return read_detector(detector)
    if os.fspath(detector).strip("0123456789abcdef"):
        raise TsplatError(f"{detector} is neither a directory nor a run's id.")
    return load_run_detector(open_workspace(workspace), os.fspath(detector))
