"""Reads a dataset of the Hugging Face hub at one commit, with the splits that its repository declares.

The data files are parsed like a user's own. `datasets.load_dataset` would convert CSV cells such as `None` and `007`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from tsplat.data.splits import SPLIT_ALIASES, SPLITS, Split
from tsplat.data.userfiles.conflicts import check_label_conflicts
from tsplat.data.userfiles.errors import MissingLabelsError
from tsplat.data.userfiles.labelled_answers import merge_answer_rows
from tsplat.data.userfiles.reader import ItemReader
from tsplat.data.userfiles.records import check_size
from tsplat.data.userfiles.sources import get_file_format
from tsplat.data.userfiles.splitting import build_splits, parse_split_weights, partition_by_weights
from tsplat.errors import ConfigurationError, TsplatError, require_known
from tsplat.io.hub import DatasetSnapshot

_REFERENCE = re.compile(r"(?P<repo_id>[\w.-]+(?:/[\w.-]+)?)(?::(?P<config>[^@]+))?(?:@(?P<revision>.+))?")
_METADATA_FILES = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
# The naming conventions of the hub for a repository whose card lists no files, in order of precedence.
_SHARD_PATH = re.compile(r"data/(\w+)-\d{5}-of-\d{5}.*")
_SPLIT_KEYWORD = re.compile(
    r"(?<![a-zA-Z])(train|training|validation|valid|val|dev|test|testing|eval|evaluation)(?![a-zA-Z])"
)
_HUB_SPLIT_BY_KEYWORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def load_hub_splits(
    reference: str,
    reader: ItemReader,
    *,
    hub_splits: str | None = None,
    split: str | None = None,
    keep_conflicts: bool = False,
) -> dict[str, Split]:
    """Download and read a hub dataset. Splits that are left out are noted in `reader.mapping`.

    Args:
        reference: `OWNER/NAME[:CONFIG][@REVISION]`.
        reader: Reads the data files.
        hub_splits: The hub's split for each of tsplat's, as in "train=train,test=validation". None matches them by
            name, and leaves out those without labels.
        split: As for `load_splits`. It requires that exactly one of the hub's splits is read.
        keep_conflicts: As for `load_splits`.

    Returns:
        The splits by name. Each source names the commit that was read.

    Raises:
        TsplatError: The dataset is unavailable, its configuration or splits are ambiguous, or a row is invalid.
    """
    if not (match := _REFERENCE.fullmatch(reference)):
        raise ConfigurationError(f"--hub: expected OWNER/NAME[:CONFIG][@REVISION], got {reference!r}.")
    weights = None if split is None else parse_split_weights(split)
    snapshot = DatasetSnapshot.fetch(match["repo_id"], match["revision"])
    config_name, paths_by_split = _list_split_files(snapshot, match["config"])
    pinned_reference = f"{snapshot.repo_id}{f':{config_name}' if config_name else ''}@{snapshot.revision}"
    selected_splits = _select_splits(list(paths_by_split), hub_splits)
    unused_splits = list(paths_by_split)
    splits: dict[str, Split] = {}
    for name, hub_split in selected_splits.items():
        location = f"{pinned_reference} ({hub_split})"
        paths = paths_by_split[hub_split]
        if not paths:
            raise TsplatError(f"{location} has no JSON, CSV, Parquet or Excel files.")
        check_size(location, sum(snapshot.file_sizes[path] for path in paths))
        sources = [reader.open_source(snapshot.download_file(path)) for path in paths]
        try:
            rows = reader.read_rows(sources)
        except MissingLabelsError:
            if hub_splits:
                raise
            reader.mapping.add_note(f"The hub's split {hub_split!r} has no labels.")
            continue
        if not keep_conflicts:
            check_label_conflicts(rows, location, reader.unit)
        rows = merge_answer_rows(rows, location, reader.unit)
        items, hashes = [row.item for row in rows], [source.compute_sha256() for source in sources]
        if weights and splits:
            raise ConfigurationError(
                f"--split applies to one split, but {pinned_reference} has {list(paths_by_split)}. "
                f"Omit --split, or select one, as in --hub-splits test={hub_split}."
            )
        splits |= build_splits(partition_by_weights(items, weights or {name: 1.0}), location, hashes)
        unused_splits.remove(hub_split)
    if not splits:
        raise MissingLabelsError(f"No split of {pinned_reference} has labels.")
    if unused_splits:
        reader.mapping.add_note(
            f"The hub's splits {unused_splits} are left out. --hub-splits selects splits, as in test=validation."
        )
    return splits


def _select_splits(hub_names: Sequence[str], hub_splits: str | None) -> dict[str, str]:
    """Return the name of the hub's split for each of tsplat's splits that is read."""
    selected_splits: dict[str, str] = {}
    if hub_splits:
        for entry in hub_splits.split(","):
            name, _, hub_name = map(str.strip, entry.partition("="))
            if name not in SPLITS or name in selected_splits or not hub_name or hub_name in selected_splits.values():
                raise ConfigurationError(
                    "--hub-splits: expected train, val or test, each at most once and with its own split of the hub, "
                    f"as in train=train,test=validation, got {hub_splits!r}."
                )
            require_known("split in --hub-splits", hub_name, hub_names)
            selected_splits[name] = hub_name
        return selected_splits
    # `validation` precedes `dev` among the aliases. MMLU has both, and keeps few-shot examples in `dev`.
    for alias, name in SPLIT_ALIASES.items():
        if alias in hub_names:
            selected_splits.setdefault(name, alias)
    if not selected_splits and len(hub_names) > 1:
        raise TsplatError(f"The hub's splits are {hub_names}. Select them, as in --hub-splits test={hub_names[0]}.")
    return selected_splits or {"test": hub_names[0]}


def _list_split_files(snapshot: DatasetSnapshot, config_name: str | None) -> tuple[str | None, dict[str, list[str]]]:
    """Return the configuration's name, if the repository has any, and the data files of each of its splits."""
    config = _select_config(snapshot, config_name)
    directory = PurePosixPath(config.get("data_dir") or "")
    data_paths = [
        path.relative_to(directory)
        for path in sorted(map(PurePosixPath, snapshot.file_sizes))
        if path.is_relative_to(directory) and _is_data_file(path)
    ]
    if "data_files" in config:
        paths_by_split = {
            split: [path for path in data_paths if any(path.full_match(pattern) for pattern in patterns)]
            for split, patterns in _parse_data_files(config["data_files"]).items()
        }
    else:
        paths_by_split = _group_files_by_name(data_paths)
    if not any(paths_by_split.values()):
        raise TsplatError(
            f"{snapshot.repo_id} has no JSON, CSV, Parquet or Excel files for the configuration "
            f"{config.get('config_name', 'default')!r}. For a dataset with a loading script, the hub may have a "
            f"conversion: --hub {snapshot.repo_id}:CONFIG@refs/convert/parquet."
        )
    return config.get("config_name"), {
        split: [str(directory / path) for path in paths] for split, paths in paths_by_split.items()
    }


def _is_data_file(path: PurePosixPath) -> bool:
    is_hidden = any(part.startswith((".", "__")) for part in path.parts)
    return bool(get_file_format(Path(path))) and not is_hidden and path.name not in _METADATA_FILES


def _select_config(snapshot: DatasetSnapshot, config_name: str | None) -> Mapping[str, Any]:
    """Return an entry of the card's `configs`. Without those, a configuration is a directory."""
    configs = {
        str(config.get("config_name", "default")): config for config in snapshot.read_card().get("configs") or ()
    }
    if not configs:
        return {"config_name": config_name, "data_dir": config_name} if config_name else {}
    if config_name is None:
        default_names = [name for name, config in configs.items() if config.get("default") or name == "default"]
        if not default_names and len(configs) > 1:
            raise TsplatError(
                f"{snapshot.repo_id} has several configurations. Pass --hub {snapshot.repo_id}:CONFIG with one of: "
                f"{', '.join(configs)}."
            )
        config_name = [*default_names, *configs][0]
    require_known(f"configuration of {snapshot.repo_id}", config_name, configs)
    return configs[config_name]


def _parse_data_files(data_files: Any) -> dict[str, list[str]]:
    """Return each split's glob patterns. `data_files` is a pattern, or a list of patterns or of `{split, path}`."""
    patterns_by_split: dict[str, list[str]] = defaultdict(list)
    for entry in data_files if isinstance(data_files, list) else [data_files]:
        split, patterns = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        patterns_by_split[str(split)] += map(str, patterns if isinstance(patterns, list) else [patterns])
    return patterns_by_split


def _group_files_by_name(paths: Sequence[PurePosixPath]) -> dict[str, list[PurePosixPath]]:
    """Assign the files of the most common format to splits by their paths. If none names a split, all are `train`."""
    format_counts = Counter(get_file_format(Path(path)) for path in paths if path.suffix != ".txt")
    main_formats = [file_format for file_format, _ in format_counts.most_common(1)]
    paths = [path for path in paths if get_file_format(Path(path)) in main_formats and path.suffix != ".txt"]
    paths_by_split = defaultdict(list)
    for path in paths:
        if match := _SHARD_PATH.fullmatch(str(path)):
            paths_by_split[match[1]].append(path)
    if not paths_by_split:
        for path in paths:
            if match := _SPLIT_KEYWORD.search(str(path)):
                paths_by_split[_HUB_SPLIT_BY_KEYWORD[match[1]]].append(path)
    return paths_by_split or {"train": list(paths)}
