"""Converts a trained scorer to the files of a detector, and back."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch

from tsplat.errors import TsplatError
from tsplat_readers.detector_format import DESCRIPTION_FILE, WEIGHTS_FILE, decode_description, encode_detector
from tsplat_readers.registry import ScorerConfig
from tsplat_readers.scorer import Scorer


def pack_tensors(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """Return `tensors` in safetensors format."""
    # Cloned, since on a GPU the LSTM's weights share one block of memory, which safetensors rejects.
    return safetensors.torch.save(
        {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    )


def pack_scorer(
    scorer: Scorer,
    scorer_config: ScorerConfig,
    cache: Mapping[str, Any],
    completion: bool | None = None,
    shuffle_choices: bool = False,
    step_threshold: float | None = None,
) -> dict[str, bytes]:
    """Return the files of a detector directory, by file name.

    Args:
        scorer: The trained scorer.
        scorer_config: Its kind and settings, with defaults filled in.
        cache: The model and the prompt that it reads, from `CacheSettings.to_row`.
        completion: Whether the donor's items were completions, from `infer_completion`.
        shuffle_choices: The donor's `Cache.has_shuffled_choices`.
        step_threshold: As in `encode_detector`.
    """
    if shuffle_choices:
        cache = {**cache, "shuffle_choices": True}
    return encode_detector(asdict(scorer_config), cache, completion, pack_tensors(scorer.state_dict()), step_threshold)


def unpack_scorer(files: Mapping[str, bytes], trust_code: bool = False) -> Scorer:
    """Verify a detector's `files`, of any format, and return its scorer in evaluation mode.

    Raises:
        TsplatError: A file is corrupt, or the detector is a custom reader and `trust_code` is false.
    """
    description = decode_description(files)
    try:
        scorer_config = ScorerConfig(**description["design"])
        if scorer_config.is_custom and not trust_code:
            raise TsplatError("This detector holds Python code, in detector.json. To run it, give --trust-code.")
        scorer = scorer_config.build(description["cache"]["n_layers"], description["cache"]["width"])
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise TsplatError(f"This detector's {DESCRIPTION_FILE} is corrupt: {error!r}") from error
    try:
        scorer.load_state_dict(safetensors.torch.load(files[WEIGHTS_FILE]))
    except (ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise TsplatError(f"This detector's {WEIGHTS_FILE} is corrupt: {error!r}") from error
    return scorer.eval()
