"""Converts a reader that was trained in this process, as by `trainer.fit`, to a stored detector."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from tsplat.cache.batch import BatchSource, read_batch
from tsplat.errors import TsplatError
from tsplat_readers.detector_format import infer_completion, write_detector
from tsplat_readers.models.custom.config import CUSTOM_KIND, CustomConfig
from tsplat_readers.models.custom.notebook_source import build_class_source
from tsplat_readers.registry import ScorerConfig, get_builtin_config
from tsplat_readers.scorer import Scorer
from tsplat_readers.serialization import pack_scorer, unpack_scorer

if TYPE_CHECKING:
    from tsplat.cache.cache import Cache

_VERIFIED_ITEM_COUNT = 8


def export_reader(reader: Scorer, train: "Cache", output_directory: str | os.PathLike[str]) -> None:
    """Write the files of `pack_reader` to `output_directory`, which must be new or empty.

    `LiveDetector.load` and `tsplat score --detector` read the directory.
    """
    write_detector(pack_reader(reader, train), output_directory)


def pack_reader(reader: Scorer, train: "Cache") -> dict[str, bytes]:
    """Return the detector files of a trained reader, by file name. `LiveDetector` accepts them.

    Args:
        reader: A built-in scorer, or a `Learner` whose constructor takes `(n_layers, width)`. It is put in
            evaluation mode.
        train: Its training split, which gives the model, the prompt and the completion setting.

    Raises:
        TsplatError: The reader's code cannot be stored, or the stored reader does not reproduce its outputs.
    """
    if train.is_step_view:
        raise TsplatError("A detector of steps needs a threshold. Train it with `train-grid --methods FILE.py:CLASS`.")
    scorer_config = get_builtin_config(reader) or _build_custom_config(type(reader))
    files = pack_scorer(
        reader,
        scorer_config.fill_defaults(),
        train.settings.to_row(),
        infer_completion(train.items),
        train.has_shuffled_choices,
    )
    try:
        _verify_round_trip(reader, files, train)
    except Exception as error:
        # A user's reader can raise any exception type.
        raise TsplatError(
            f"{type(reader).__name__} cannot be exported: rebuilt from its source and `state_dict()`, it does not "
            "reproduce the trained reader's outputs. Check that its constructor needs only (n_layers, width), that "
            f"every tensor is a parameter or a buffer, and that its code has not changed since training. Cause: {error}"
        ) from error
    return files


def _build_custom_config(reader_class: type) -> ScorerConfig:
    config = CustomConfig.from_source(reader_class.__name__, build_class_source(reader_class), Path.cwd())
    return ScorerConfig(CUSTOM_KIND.name, asdict(config))


@torch.no_grad()
def _verify_round_trip(reader: Scorer, files: dict[str, bytes], train: BatchSource) -> None:
    device = next((tensor.device for tensor in reader.state_dict().values()), torch.device("cpu"))
    indices = range(min(_VERIFIED_ITEM_COUNT, len(train.items)))
    expected, actual = (
        scorer.explain(read_batch(train, indices, scorer.needs, device))
        for scorer in (reader.eval(), unpack_scorer(files, trust_code=True).to(device))
    )
    torch.testing.assert_close(actual, expected)
