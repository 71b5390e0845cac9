"""Times tsplat and the implementations in rivals.py from a loaded model to synced files, on the same items."""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from common import create_parser, load_test_items, measure_median_seconds, measure_seconds
from training import measure_synchronized_seconds
from tsplat.cache.cache import Cache
from tsplat.cache.index import CacheIndex
from tsplat.data.datasets import DatasetSubset
from tsplat.data.items import Item, make_item
from tsplat.model.dense import apply_linear
from tsplat.model.engine import Engine, load_engine
from tsplat.model.prompts import TreeBuilder, render_item
from tsplat.model.resolution import Model
from tsplat.model.templates import PROMPTS
from tsplat.workspace import Workspace
from tsplat_jobs.admin.recompute import TOLERANCES
from tsplat_jobs.display import TextTable, format_size
from tsplat_jobs.extract.job import ExtractConfig
from tsplat_jobs.extract.plan import SHARDS_PER_WORKER, ModelPlan
from tsplat_jobs.extract.worker import Extractor

RIVALS = "paper,transformers,transformer_lens,nnsight,lmprobe,kv_cache"
PREFIX_SHARING_RIVAL = "kv_cache"
THREAD_COUNT = torch.get_num_threads()
ON_GPU = torch.cuda.is_available()


def choose_items(dataset: str, builder: TreeBuilder, n_tokens: int) -> list[Item]:
    """Return the first items that total `n_tokens` over all candidates. `made:CHOICES:WORDS` gives synthetic items."""
    if dataset.startswith("made:"):
        rng, (n_choices, n_words) = random.Random(0), map(int, dataset.split(":")[1:])
        words = ["the", "red", "fox", "went", "over", "a", "long", "river", "and", "saw", "two", "old", "trees"]
        items = [
            make_item(
                " ".join(rng.choices(words, k=n_words)),
                [" ".join([words[choice], *rng.choices(words, k=4)]) for choice in range(n_choices)],
                0,
            )
            for _ in range(200)
        ]
    else:
        items = load_test_items(dataset, 500)
    cumulative_tokens = np.cumsum([tree.path_tokens for tree in builder.build(items)])
    return items[: int(np.searchsorted(cumulative_tokens, n_tokens)) + 1]


def extract_with_tsplat(model: Model, engine: Engine, items: list[Item], output_directory: Path) -> tuple[float, Cache]:
    """Return the duration of tokenizing, computing and publishing `items`, and their cache.

    `tsplat.extract` also resolves the model and audits the dataset, which the other implementations do not do.
    """
    workspace = Workspace(output_directory, create=True)
    settings = ExtractConfig(models=[]).build_settings(model, on_gpus=ON_GPU)
    plan = ModelPlan(model, CacheIndex(workspace.catalog, settings))
    subset = DatasetSubset("", "", "", items)
    extractor = Extractor(engine, settings, workspace.storage, "benchmark", THREAD_COUNT)
    start = time.perf_counter()
    plan.add_subset(subset)
    with ThreadPoolExecutor(SHARDS_PER_WORKER) as pool:
        for record in pool.map(extractor.extract_shard, plan.split_into_shards(SHARDS_PER_WORKER)):
            workspace.catalog.publish([record])
    duration = time.perf_counter() - start
    locations = CacheIndex(workspace.catalog, settings).locations
    return duration, Cache(settings, subset, [locations[item.id] for item in items])


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--datasets", default="arc-challenge,commonsenseqa,mmlu,factor-expert")
    argument_parser.add_argument("--tokens", type=int, default=4000, help="for each dataset, over all candidates")
    argument_parser.add_argument("--rivals", default=RIVALS)
    argument_parser.add_argument(
        "--python", default=sys.executable, help="an interpreter that has rivals.txt installed"
    )
    arguments = argument_parser.parse_args()

    start = time.perf_counter()
    model = Model.find(arguments.model)
    root = Path(tempfile.mkdtemp())
    dtype = ExtractConfig(models=[]).build_settings(model, on_gpus=ON_GPU).dtype
    engine = load_engine(model.source, model.revision, dtype)
    builder = TreeBuilder(model.tokenizer)
    startup_seconds = {"tsplat": time.perf_counter() - start}
    server = subprocess.Popen(
        [arguments.python, Path(__file__).with_name("rivals.py"), arguments.model],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"LMPROBE_CACHE_DIR": str(root), "TQDM_DISABLE": "1"},
        text=True,
    )
    sizes, expected = {}, {}

    def time_extraction(name: str, items: list[Item]) -> float:
        output_directory = root / name
        output_directory.mkdir()
        if name == "tsplat":
            duration, cache = extract_with_tsplat(model, engine, items, output_directory)
            first_candidate = cache[0].candidates[0]
            expected.update(
                states=first_candidate.states("last")[0].astype(float), likelihood=first_candidate.logprobs.sum()
            )
        else:
            texts = [render_item(item, PROMPTS["bare"]) for item in items]
            print(json.dumps([name, texts, str(output_directory)]), file=server.stdin, flush=True)
            duration, states, likelihood = json.loads(server.stdout.readline())
            errors = np.linalg.norm(states - expected["states"], axis=1) / np.linalg.norm(states, axis=1)
            assert errors.max() < TOLERANCES[dtype], (
                f"{name}: relative errors of the states exceed {TOLERANCES[dtype]}: {errors}"
            )
            assert likelihood is None or abs(likelihood / expected["likelihood"] - 1) < TOLERANCES[dtype] / 4, (
                f"{name}: expected the likelihood {expected['likelihood']}, got {likelihood}"
            )
        sizes[name] = sum(path.stat().st_size for path in output_directory.rglob("*"))
        shutil.rmtree(output_directory)
        return duration

    names = ["tsplat", *arguments.rivals.split(",")]
    for name in names:
        duration = measure_seconds(partial(time_extraction, name, [make_item("Is it warm?", ["Yes", "No"], 0)]))
        startup_seconds[name] = startup_seconds.get(name, 0) + duration
    print("Start-up:", ", ".join(f"{name} {duration:.1f} s" for name, duration in startup_seconds.items()))
    torch.set_num_threads(THREAD_COUNT)
    inputs, weights = (
        torch.randn(rows, model.width).to(engine.device, engine.model.dtype)
        for rows in (engine.micro_batch_tokens, 4 * model.width)
    )
    peak_flops = (
        2
        * len(inputs)
        * weights.numel()
        / min(measure_synchronized_seconds(partial(apply_linear, inputs, weights)) for _ in range(20))
    )
    flops_per_token, flops_per_answer_token = (
        2 * sum(weight.numel() for weight in module.parameters())
        for module in (engine._blocks, engine.model.get_output_embeddings())
    )

    rows, ratios = [], []
    for dataset in arguments.datasets.split(","):
        items = choose_items(dataset, builder, arguments.tokens)
        trees = builder.build(items)
        durations = measure_median_seconds(
            {name: partial(time_extraction, name, items) for name in names}, arguments.rounds
        )
        token_saving = sum(tree.path_tokens for tree in trees) / sum(map(len, trees))
        ratios.append(min(durations[name] for name in names[1:] if name != PREFIX_SHARING_RIVAL) / durations["tsplat"])
        total_flops = sum(
            len(tree) * flops_per_token + (len(tree) - tree.get_first_node("answer")) * flops_per_answer_token
            for tree in trees
        )
        metrics = (ratios[-1], token_saving, ratios[-1] / token_saving, total_flops / peak_flops / durations["tsplat"])
        rows.append((dataset, len(items), *(f"{value:.2f}" for value in (*durations.values(), *metrics))))
        print(
            dataset,
            "on disk:",
            ", ".join(f"{name} {format_size(byte_count)}" for name, byte_count in sizes.items()),
            flush=True,
        )
    print(TextTable(("Seconds", "Items", *names, "Ratio", "Token saving", "Of saving", "Of matmul rate"), rows))
    print(
        f"Ratio: to the fastest rival except {PREFIX_SHARING_RIVAL}. "
        f"Geometric mean {statistics.geometric_mean(ratios):.2f}."
    )
    print(
        f"With {THREAD_COUNT} threads, the {engine.device.type} device "
        f"multiplies matrices at {peak_flops / 1e9:,.0f} GFLOPS."
    )
    server.communicate()
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
