"""Times `tsplat.extract` on ARC-Easy with five shots and with none, and compares its states with plain passes."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import tsplat
from common import create_parser, measure_median_seconds, measure_seconds
from tsplat.cache.cache import Cache

DATASET = "arc-easy"
SHOT_COUNTS = (0, 5)
COMPARED_ITEM_COUNT = 3


@torch.no_grad()
def compute_max_error(model: torch.nn.Module, cache: Cache) -> float:
    """Return the largest relative error of a cached answer state, against one unmodified pass for its candidate."""
    errors = []
    for item in cache[:COMPARED_ITEM_COUNT]:
        candidate = item.candidates[-1]
        input_ids = torch.tensor(candidate.token_ids).long()[None]
        hidden_states = model(input_ids, output_hidden_states=True, logits_to_keep=1).hidden_states
        # The first entry is the embeddings, and the last follows the final norm.
        expected = torch.stack(hidden_states[1:-1], 2)[0, candidate.answer_start :].numpy()
        differences = candidate.states("answer")[:, :-1] - expected
        errors.append((np.linalg.norm(differences, axis=-1) / np.linalg.norm(expected, axis=-1)).max())
    return max(errors)


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--items", type=int, default=100)
    argument_parser.add_argument("--prompts", default="qa,lettered")
    arguments = argument_parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        workspace = tsplat.open(Path(directory, "workspace"), create=True)
        options = {"datasets": [DATASET], "splits": ["test"], "keep_tokens": "answer", "executor": "local"}
        extract = partial(tsplat.extract, workspace, models=[arguments.model], progress=False, **options)
        plain_model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        errors = {}

        def time_extraction(prompt: str, shots: int) -> float:
            # A newly loaded model has no prefix from an earlier round. The first call also ingests the dataset.
            tsplat.unload_model()
            tsplat.remove(workspace, cache=extract(limit=1).splits[0].cache_id)
            duration = measure_seconds(partial(extract, prompt=prompt, shots=shots, limit=arguments.items))
            cache = workspace.activations(arguments.model, DATASET, prompt=prompt)
            if shots and prompt not in errors:
                errors[prompt] = compute_max_error(plain_model, cache)
            tsplat.remove(workspace, cache=cache.settings.id)
            return duration

        for prompt in arguments.prompts.split(","):
            timers = {str(shots): partial(time_extraction, prompt, shots) for shots in SHOT_COUNTS}
            zero_shot_seconds, few_shot_seconds = measure_median_seconds(timers, arguments.rounds).values()
            print(
                f"{prompt}, {arguments.items} items: {zero_shot_seconds:.1f} s without examples and "
                f"{few_shot_seconds:.1f} s with {SHOT_COUNTS[1]}, or {few_shot_seconds / zero_shot_seconds:.2f} times. "
                f"The states' largest relative error is {errors[prompt]:.1g}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
