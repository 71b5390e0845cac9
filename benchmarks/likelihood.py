"""Compares tsplat's answer log-probabilities with lm-evaluation-harness's, on the same items and examples.

The harness builds its own prompts, from its own MMLU task definition.
"""

import json
import subprocess
import sys
from collections.abc import Sequence

import numpy as np

from common import create_parser, load_test_items
from tsplat.data.items import Item
from tsplat.model.baseline_trees import build_unconditional_tree
from tsplat.model.engine import load_engine
from tsplat.model.prompts import TreeBuilder
from tsplat.model.resolution import Model
from tsplat.model.shots import build_few_shot_template
from tsplat.model.templates import PROMPTS, resolve_template
from tsplat.tree import TokenTree

SHOT_COUNT = 5
HARNESS = """
import json, pathlib, sys
import datasets, lm_eval, yaml
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM

model = HFLM(sys.argv[1], device="cpu", dtype="float32", batch_size=4)
mmlu_path = pathlib.Path(lm_eval.__file__).parent / "tasks/mmlu/default/_default_template_yaml"
results = []
for overrides, splits in json.load(sys.stdin):
    dataset = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    config = yaml.safe_load(mmlu_path.read_text()) | overrides
    task = ConfigurableTask(config=config | {"task": "task", "custom_dataset": lambda **_: dataset})
    task.build_all_requests(rank=0, world_size=1)
    results.append([total for total, _ in model.loglikelihood(task.instances, disable_tqdm=True)])
print(json.dumps(results))
"""


def format_rows(items: Sequence[Item]) -> list[dict[str, object]]:
    return [{"question": item.context, "choices": item.candidates, "answer": item.label} for item in items]


def print_agreement(name: str, items: Sequence[Item], actual: np.ndarray, expected: np.ndarray) -> None:
    """Print the largest difference between two [candidate] arrays, and how many items they decide alike."""
    offsets = np.cumsum([len(item.candidates) for item in items])[:-1]
    selections = [[scores.argmax() for scores in np.split(values, offsets)] for values in (actual, expected)]
    print(
        f"{name}: {len(actual)} answers differ by at most {np.abs(actual - expected).max():.1g}, "
        f"and the selected answers agree on {np.equal(*selections).sum()} of {len(items)} items."
    )


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--python", default=sys.executable, help="an interpreter that has rivals.txt")
    argument_parser.add_argument("--items", type=int, default=40)
    arguments = argument_parser.parse_args()
    model = Model.find(arguments.model)
    engine = load_engine(model.source)

    def build_trees(template: str, items: Sequence[Item]) -> list[TokenTree]:
        return TreeBuilder(model.tokenizer, template).build(items)

    def compute_totals(trees: Sequence[TokenTree]) -> np.ndarray:
        return np.array([logprobs.sum() for logprobs in engine.run(trees, []).answer_logprobs()])

    arc_items = load_test_items("arc-easy", arguments.items)
    mmlu_items = [item for item in load_test_items("mmlu") if len(item.candidates) == 4]
    mmlu_items, examples = mmlu_items[: arguments.items], mmlu_items[-SHOT_COUNT:]
    qa_options = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices"}
    few_shot_template = build_few_shot_template("lettered", "mmlu", examples, model.tokenizer)
    cases = {
        "ARC-Easy, qa": (PROMPTS["qa"], arc_items, qa_options),
        "MMLU, lettered": (resolve_template("lettered", lambda: model.tokenizer), mmlu_items, {}),
        f"MMLU, lettered, {SHOT_COUNT} shots": (few_shot_template, mmlu_items, {"num_fewshot": SHOT_COUNT}),
    }
    tasks = [(items, options) for _, items, options in cases.values()]
    # With an empty question, the harness gives the unconditional term of its `acc_mutual_info`.
    tasks.append((arc_items, qa_options | {"doc_to_text": "{{''}}"}))
    requests = [
        ({"num_fewshot": 0} | options, {"test": format_rows(items), "dev": format_rows(examples)})
        for items, options in tasks
    ]
    command = [arguments.python, "-c", HARNESS, arguments.model]
    output = subprocess.check_output(command, input=json.dumps(requests), text=True)
    *harness_totals, harness_unconditional = map(np.array, json.loads(output.splitlines()[-1]))
    for (name, (template, items, _)), expected in zip(cases.items(), harness_totals, strict=True):
        print_agreement(name, items, compute_totals(build_trees(template, items)), expected)

    trees = build_trees(PROMPTS["qa"], arc_items)
    start_token_id = TreeBuilder(model.tokenizer).get_start_token_id()
    unconditional_totals = compute_totals([build_unconditional_tree(tree, start_token_id) for tree in trees])
    expected = harness_totals[0] - harness_unconditional
    print_agreement("ARC-Easy, qa, pmi", arc_items, compute_totals(trees) - unconditional_totals, expected)


if __name__ == "__main__":
    main()
