"""The two files of a stored detector, and their checksums. This module does not import torch."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tsplat.data.items import Item
from tsplat.errors import TsplatError
from tsplat.model.templates import PROMPTS, Template, describe_prompt

DETECTOR_FORMAT = 2
DESCRIPTION_FILE, WEIGHTS_FILE = DETECTOR_FILES = ("detector.json", "weights.safetensors")
_BLANK_CHECKSUM = "0" * 64
_FORMAT_1_KEYS = {"format", "design", "cache"}


def infer_completion(items: Sequence[Item]) -> bool | None:
    """Return whether a donor's `items` are completions, or None if they are mixed or are statements."""
    completion_flags = {item.completion for item in items if item.is_multiple_choice or item.samples}
    return completion_flags.pop() if len(completion_flags) == 1 else None


def resolve_completion(description: Mapping[str, Any], completion: bool | None) -> bool | None:
    """Return whether to score choices as completions, or None if the caller must choose.

    Args:
        description: The contents of detector.json.
        completion: The caller's choice, which overrides the stored setting unless it is None.
    """
    if completion is not None:
        return completion
    if description["format"] == 1:
        return False
    template = description["cache"]["template"]
    # These templates give a completion the same text as a question.
    if description["completion"] is None and (template == PROMPTS["bare"] or Template.parse(template).lists_choices):
        return False
    return description["completion"]


def make_completion_error(description: Mapping[str, Any]) -> TsplatError:
    """Return the error for a question that is scored when `resolve_completion` gives None."""
    return TsplatError(
        "This detector's donor was not only questions or only completions, so it has no default for the prompt "
        f"{describe_prompt(description['cache']['template'])!r}. Give --completion (completion=True) if the choices "
        "continue the question's text, or --no-completion (completion=False) to apply the prompt."
    )


def encode_detector(
    design: Mapping[str, Any],
    cache: Mapping[str, Any],
    completion: bool | None,
    weights: bytes,
    step_threshold: float | None = None,
) -> dict[str, bytes]:
    """Return a detector's files in the current format, by file name.

    Args:
        design: The scorer's kind and settings.
        cache: The settings of the cache that it was trained on.
        completion: Whether the donor's items were completions; None if unknown, mixed or statements.
        weights: The scorer's state in safetensors format.
        step_threshold: For a scorer that was trained on steps, the score below which a step counts as an error.
    """
    description = {
        "format": DETECTOR_FORMAT,
        "sha256": _BLANK_CHECKSUM,
        "weights_sha256": _compute_sha256(weights),
        "completion": completion,
        "design": design,
        "cache": cache,
    }
    if step_threshold is not None:
        description["step_threshold"] = step_threshold
    # `sha256` is the hash of the whole file with that value set to zeros.
    unsigned_json = json.dumps(description, indent=2).encode()
    signed_json = unsigned_json.replace(_BLANK_CHECKSUM.encode(), _compute_sha256(unsigned_json).encode(), 1)
    return {DESCRIPTION_FILE: signed_json, WEIGHTS_FILE: weights}


def decode_description(files: Mapping[str, bytes], directory: str | os.PathLike[str] = "") -> dict[str, Any]:
    """Verify a detector's `files` and return the contents of detector.json. Format 1 has no checksums.

    Raises:
        TsplatError: A file is corrupt, or has a newer format. The message gives its path in `directory`.
    """
    data, path = files[DESCRIPTION_FILE], Path(directory, DESCRIPTION_FILE)
    try:
        description = json.loads(data)
    except ValueError as error:
        raise _make_corruption_error(path, f"it is not valid JSON ({error})") from error
    if not isinstance(description, dict) or not isinstance(description.get("format"), int):
        raise _make_corruption_error(path, "it has no format number")
    if description["format"] == 1 and description.keys() == _FORMAT_1_KEYS:
        return description

    checksum = str(description.get("sha256"))
    if _compute_sha256(data.replace(checksum.encode(errors="replace"), _BLANK_CHECKSUM.encode(), 1)) != checksum:
        if description["format"] <= DETECTOR_FORMAT:
            raise _make_corruption_error(path, "its SHA-256 checksum does not match")
        raise _make_corruption_error(path, f"it has format {description['format']} and no valid checksum")
    if description["format"] > DETECTOR_FORMAT:
        raise TsplatError(f"{path} has format {description['format']}, and this tsplat reads up to {DETECTOR_FORMAT}.")
    if _compute_sha256(files[WEIGHTS_FILE]) != description["weights_sha256"]:
        raise _make_corruption_error(Path(directory, WEIGHTS_FILE), "its SHA-256 checksum does not match")
    return description


def read_detector(directory: str | os.PathLike[str]) -> dict[str, bytes]:
    """Read and verify the files of an exported detector. Raises `TsplatError` if one is missing or corrupt."""
    try:
        files = {name: Path(directory, name).read_bytes() for name in DETECTOR_FILES}
    except (FileNotFoundError, NotADirectoryError) as error:
        raise TsplatError(f"{directory} is not an exported detector: {error.filename} does not exist.") from error
    decode_description(files, directory)
    return files


def write_detector(files: Mapping[str, bytes], output_directory: str | os.PathLike[str]) -> None:
    """Write a detector's `files` to `output_directory`. Raises `TsplatError` unless it is new or empty."""
    directory = Path(output_directory)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise TsplatError(f"{directory} is not empty. Export to a new directory.")
    directory.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (directory / name).write_bytes(data)


def _compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _make_corruption_error(path: Path, reason: str) -> TsplatError:
    return TsplatError(f"{path} is corrupt: {reason}. Copy or export the detector again.")
