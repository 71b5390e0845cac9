"""Other implementations of state extraction, which answer JSON lines from extraction.py. It does not import tsplat.

Each runs length-sorted batches where it can, applies the output head only at answer positions, and stores float16.
lmprobe stores float32 and gives no answer likelihoods.
"""

import copy
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = "bfloat16" if DEVICE == "cuda" else "float32"
BATCH_TOKENS = 4096 if DEVICE == "cuda" else 768
Items = list[tuple[str, list[str]]]
Verification = tuple[torch.Tensor, float | None]
"""For the first candidate: the last token's [layer, width] states, and the answer's log-probability."""


class Rivals:
    def __init__(self, name: str) -> None:
        self.name = name
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = self.load_model()
        self.body = self.model.base_model
        self.blocks = next(module for module in self.body.modules() if isinstance(module, torch.nn.ModuleList))
        self.norm = getattr(self.body, "norm", None) or self.body.ln_f

    def load_model(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=DTYPE, device_map=DEVICE)

    def encode_items(self, items: Items) -> list[tuple[list[int], int]]:
        """Return each candidate's token ids, and the index of its first answer token."""
        pairs = [(question, answer) for question, answers in items for answer in answers]
        encoding = self.tokenizer([question + answer for question, answer in pairs], return_offsets_mapping=True)
        return [
            (ids, sum(end <= len(question) for _, end in offsets))
            for (question, _), ids, offsets in zip(
                pairs, encoding["input_ids"], encoding["offset_mapping"], strict=True
            )
        ]

    def run_blocks(self, ids: torch.Tensor, **options: Any) -> tuple[torch.Tensor, ...]:
        """Return each block's [text, token, width] output."""
        outputs: list[torch.Tensor] = []
        hooks = [block.register_forward_hook(lambda _, __, output: outputs.append(output)) for block in self.blocks]
        self.body(input_ids=ids.to(DEVICE), **{"use_cache": False} | options)
        for hook in hooks:
            hook.remove()
        return tuple(outputs)

    def compute_likelihoods(self, preceding_states: list[torch.Tensor], answers: list[list[int]]) -> torch.Tensor:
        """Return [text] log-probabilities, given the last block's [token, width] outputs before each answer token."""
        logits = self.model.get_output_embeddings()(self.norm(torch.cat(preceding_states)))
        tokens = torch.tensor([token for answer in answers for token in answer], device=DEVICE)
        logprobs = -torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="none").cpu()
        return torch.stack([answer_logprobs.sum() for answer_logprobs in logprobs.split(list(map(len, answers)))])

    def extract_in_batches(
        self, items: Items, output_directory: Path, run_blocks: Callable[[torch.Tensor], Any]
    ) -> Verification:
        texts = self.encode_items(items)
        with (output_directory / "states.bin").open("wb") as file:
            for batch in _batch_by_length([len(ids) for ids, _ in texts]):
                batch_texts = [texts[index] for index in batch]
                layers = run_blocks(_pad_sequences([ids for ids, _ in batch_texts]))
                preceding_states = [
                    layers[-1][row, start - 1 : len(ids) - 1] for row, (ids, start) in enumerate(batch_texts)
                ]
                likelihoods = self.compute_likelihoods(preceding_states, [ids[start:] for ids, start in batch_texts])
                states = _copy_to_host(torch.stack([layer.half() for layer in layers], 2))
                for row, (ids, _) in enumerate(batch_texts):
                    file.write(states[row, : len(ids)].numpy())
                file.write(likelihoods.numpy())
                if 0 in batch:
                    verification = (
                        states[batch.index(0), len(texts[0][0]) - 1].clone(),
                        likelihoods[batch.index(0)].item(),
                    )
        return verification

    def extract_with_paper(self, items: Items, output_directory: Path) -> Verification:
        import h5py

        verifications = []
        with h5py.File(output_directory / "states.h5", "w") as file:
            for index, (ids, start) in enumerate(self.encode_items(items)):
                layers = self.run_blocks(torch.tensor([ids]))
                states = _copy_to_host(torch.stack(layers, 2)[0].half())
                likelihood = self.compute_likelihoods([layers[-1][0, start - 1 : -1]], [ids[start:]]).item()
                file.create_dataset(str(index), data=states.flatten(0, 1).numpy()).attrs["likelihood"] = likelihood
                verifications.append((states[-1].clone(), likelihood))
        return verifications[0]

    def extract_with_transformers(self, items: Items, output_directory: Path) -> Verification:
        return self.extract_in_batches(items, output_directory, self.run_blocks)

    @cached_property
    def bridge(self) -> Any:
        from transformer_lens.model_bridge import TransformerBridge

        return TransformerBridge.boot_transformers(self.name, device=DEVICE, dtype=getattr(torch, DTYPE))

    def extract_with_transformer_lens(self, items: Items, output_directory: Path) -> Verification:
        names = [f"blocks.{layer}.hook_out" for layer in range(len(self.blocks))]

        def run_blocks(ids: torch.Tensor) -> list[torch.Tensor]:
            _, cache = self.bridge.run_with_cache(ids, names_filter=names, stop_at_layer=len(names))
            return [cache[name] for name in names]

        return self.extract_in_batches(items, output_directory, run_blocks)

    @cached_property
    def traced_model(self) -> tuple[Any, str]:
        import nnsight

        path = next(name for name, module in self.body.named_children() if module is self.blocks)
        return nnsight.NNsight(self.load_model().base_model), path

    def extract_with_nnsight(self, items: Items, output_directory: Path) -> Verification:
        import nnsight

        model, path = self.traced_model

        def run_blocks(ids: torch.Tensor) -> list[torch.Tensor]:
            with model.trace(input_ids=ids, use_cache=False):
                layers = nnsight.save([block.output for block in getattr(model, path)])
            return layers

        return self.extract_in_batches(items, output_directory, run_blocks)

    def extract_with_lmprobe(self, items: Items, output_directory: Path) -> Verification:
        from lmprobe.extract import extract, load_batch_layer

        texts = [question + answer for question, answers in items for answer in answers]
        lengths = [len(ids) for ids, _ in self.encode_items(items)]
        order = np.argsort(lengths).tolist()
        batch_size = max(4, BATCH_TOKENS * len(texts) // sum(lengths))
        backend_options = {"remote": False, "backend": "local", "device": DEVICE, "dtype": DTYPE}
        prefix = extract(
            self.name,
            [texts[index] for index in order],
            output_dir=output_directory.name,
            batch_size=batch_size,
            **backend_options,
        )
        batch, row = divmod(order.index(0), batch_size)
        stored_layers = [load_batch_layer(prefix, layer, batch) for layer in range(len(self.blocks))]
        return torch.stack([states[row][mask[row].bool()][-1] for states, mask in stored_layers]), None

    def extract_with_kv_cache(self, items: Items, output_directory: Path) -> Verification:
        """Run each question once, then its answers as one batch that attends to the question's key-value cache."""
        verifications = []
        with (output_directory / "states.bin").open("wb") as file:
            for item in items:
                texts = self.encode_items([item])
                prefix_length = min(start for _, start in texts)
                while any(ids[:prefix_length] != texts[0][0][:prefix_length] for ids, _ in texts):
                    prefix_length -= 1
                cache = transformers.DynamicCache(config=copy.copy(self.model.config))
                question_states = self.run_blocks(
                    torch.tensor([texts[0][0][:prefix_length]]), past_key_values=cache, use_cache=True
                )
                cache.batch_repeat_interleave(len(texts))
                answer_states = self.run_blocks(
                    _pad_sequences([ids[prefix_length:] for ids, _ in texts]), past_key_values=cache
                )
                preceding_states = [
                    torch.cat([question_states[-1][0], answer_states[-1][row]])[start - 1 : len(ids) - 1]
                    for row, (ids, start) in enumerate(texts)
                ]
                likelihoods = self.compute_likelihoods(preceding_states, [ids[start:] for ids, start in texts])
                states = _copy_to_host(torch.stack(answer_states, 2).half())
                for tensor in (_copy_to_host(torch.stack(question_states, 2).half()), states, likelihoods):
                    file.write(tensor.numpy())
                verifications.append((states[0, len(texts[0][0]) - prefix_length - 1].clone(), likelihoods[0].item()))
        return verifications[0]


def _batch_by_length(lengths: list[int]) -> Iterator[list[int]]:
    """Yield batches of indices, longest first. A batch ends early if padding would exceed 10% of its length."""
    order = np.argsort(lengths)[::-1].tolist()
    while order:
        max_length = lengths[order[0]]
        similar_count = sum(lengths[index] >= 0.9 * max_length for index in order)
        batch_size = max(1, min(max(similar_count, BATCH_TOKENS // 4 // max_length), BATCH_TOKENS // max_length))
        yield order[:batch_size]
        order = order[batch_size:]


def _pad_sequences(texts: list[list[int]]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True).to(DEVICE)


def _copy_to_host(states: torch.Tensor) -> torch.Tensor:
    return states if states.is_cpu else torch.empty_like(states, device="cpu", pin_memory=True).copy_(states)


def serve_requests(model: str) -> None:
    reply_stream, sys.stdout = sys.stdout, sys.stderr
    rivals = Rivals(model)
    for line in sys.stdin:
        method, items, output_directory = json.loads(line)
        start = time.perf_counter()
        with torch.no_grad():
            states, likelihood = getattr(rivals, f"extract_with_{method}")(items, Path(output_directory))
        os.sync()
        print(json.dumps([time.perf_counter() - start, states.tolist(), likelihood]), file=reply_stream, flush=True)


if __name__ == "__main__":
    serve_requests(sys.argv[1])
