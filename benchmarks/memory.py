"""Peak memory of extracting and training as a dataset grows tenfold, each in a separate process.

The model has random weights, Llama-3.1-8B's hidden size and minimal blocks, so that a large cache is fast to extract.
"""

import multiprocessing
import random
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import psutil
import transformers

import tsplat
from common import create_parser
from tsplat.data.datasets import save_dataset
from tsplat.data.items import make_item
from tsplat.data.splits import Source, Split, assemble_splits
from tsplat.model.resolution import Model
from tsplat.workspace import Workspace
from tsplat_jobs.display import TextTable, format_size

_TEST_ITEM_COUNT = 10
MEMORY_LIMIT_BYTES = 4_000_000_000
"""The bytes that a training process may allocate, beyond the address space that its libraries reserve on import."""
MEMORY_BUDGET_GB = 1
"""For `--memory-gb`. The smaller donor fits it, and the larger does not."""


def measure_peak_memory(phase: str, root: str, dataset: str) -> int:
    """Run `phase`, which is "extract" or a method to train, and return this process's peak resident bytes."""
    options = {"models": [f"{root}/model"], "executor": "local", "progress": False}
    if phase == "extract":
        tsplat.extract(root, datasets=[dataset], gpus=0, **options)
    else:
        import_module("tsplat_jobs.train.job")
        limit = psutil.Process().memory_info().data + MEMORY_LIMIT_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        tsplat.train_grid(
            root,
            donors=[dataset],
            targets=[dataset],
            methods=[phase],
            seeds=[0],
            epochs=1,
            memory_gb=MEMORY_BUDGET_GB,
            **options,
        )
    with Path("/proc/self/status").open() as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--items", type=int, default=400)
    argument_parser.add_argument("--methods", nargs="*", default=["three-stream", "probe"])
    arguments = argument_parser.parse_args()
    tokenizer = Model.find(arguments.model).tokenizer
    rng = random.Random(0)
    phases = ["extract", *arguments.methods]
    block_fields = {"num_attention_heads": 1, "head_dim": 8, "intermediate_size": 8, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(hidden_size=4096, num_hidden_layers=8, vocab_size=512, **block_fields)
    rows = []
    with tempfile.TemporaryDirectory() as root:
        workspace = Workspace(root, create=True)
        transformers.LlamaForCausalLM(config).save_pretrained(f"{root}/model")
        tokenizer.save_pretrained(f"{root}/model")
        for item_count in (arguments.items, 10 * arguments.items):
            # Each digit and space is one token, with an id below `vocab_size`.
            digit_strings = [
                "".join(rng.choices("0123456789", k=11)) for _ in range(2 * (item_count + _TEST_ITEM_COUNT))
            ]
            items = [
                make_item("123", digit_strings[2 * index : 2 * index + 2], index % 2)
                for index in range(item_count + _TEST_ITEM_COUNT)
            ]
            source = Source(location="synthetic", sha256="", n_rows=len(items))
            splits = {
                "train": Split(items=items[:item_count], source=source),
                "test": Split(items=items[item_count:], source=source),
            }
            save_dataset(workspace.catalog, f"set{item_count}", assemble_splits(splits))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                peak_sizes = [
                    pool.submit(measure_peak_memory, name, root, f"set{item_count}").result() for name in phases
                ]
            query = "SELECT sum(bytes)::BIGINT FROM extractions WHERE dataset = ? AND split != 'test'"
            (cache_bytes,) = workspace.sql(query, f"set{item_count}")[0].to_pylist()
            rows.append(
                (item_count, format_size(cache_bytes), *(f"{peak_bytes / 1e6:,.0f} MB" for peak_bytes in peak_sizes))
            )
    print(
        TextTable(("Items", "Cache", *phases), rows),
        f"Memory limit for training: {format_size(MEMORY_LIMIT_BYTES)}",
        sep="\n",
    )


if __name__ == "__main__":
    main()
