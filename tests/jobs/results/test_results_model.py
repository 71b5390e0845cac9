"""Applies seeded random sequences of jobs to a tiny workspace, and compares it with an independent model.

The trained method is `calibrated-likelihood`: it has a donor and a stored detector, and its scores are likelihoods,
which the model computes by plain forward passes. `TSPLAT_TEST_SEQUENCES` sets the number of sequences.
"""

import os
import random
import shutil
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean
from tempfile import mkdtemp

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import tsplat
from tiny import add_dataset, build_model, run_plain_pass, save_model, tokenizer
from tsplat.data.items import make_item, make_labels

TRAINED_METHOD = "calibrated-likelihood"
TEMPLATES = {"bare": "{}", "qa": "Question: {}\nAnswer:"}
MODEL_SEEDS = {"main": 0, "other": 1}
WORDS = ("quick", "brown", "fox", "lazy", "dog", "went", "seven", "old", "cats", "green", "fish")
LOCAL_OPTIONS = {"executor": "local", "progress": False}


def make_items(item_count, seed, is_biased=False):
    """Return random items with one-token choices. If `is_biased`, the correct choice is longer."""
    rng, items = random.Random(seed), []
    for _ in range(item_count):
        choices, label = rng.sample(WORDS, 4), rng.randrange(4)
        if is_biased:
            choices[label] += " and a dog"
        items.append(make_item(" ".join(rng.choices(WORDS, k=6)), choices, label))
    return items


TRAIN_ITEMS = make_items(12, 1)
INITIAL_DATASETS = {
    "donor": {"train": TRAIN_ITEMS, "val": make_items(8, 2), "test": make_items(12, 3)},
    "overlapping": {"test": make_items(9, 4) + TRAIN_ITEMS[:4]},
    "biased": {"test": make_items(12, 5, is_biased=True)},
}
REPLACEMENTS = (INITIAL_DATASETS["overlapping"]["test"], make_items(9, 4) + make_items(3, 6), make_items(10, 7))


@cache
def compute_likelihoods(model, prompt, context, candidates):
    question = TEMPLATES[prompt].format(context)
    answer_start = len(tokenizer()(question)["input_ids"])
    token_ids = [tokenizer()(f"{question} {candidate}")["input_ids"] for candidate in candidates]
    return [run_plain_pass(get_reference_model(model), ids)[1][answer_start - 1 :].mean() for ids in token_ids]


@cache
def get_reference_model(model):
    return build_model("llama", MODEL_SEEDS[model])


def take_sample(items, limit):
    return tuple(sorted(items, key=lambda item: item.id)[:limit])


def get_version(items):
    return frozenset((item.id, item.label) for item in items)


def approximate_mean(values):
    return pytest.approx(fmean(values)) if values else None


@dataclass(frozen=True)
class Evaluation:
    model: str
    prompt: str
    method: str
    donor: str | None
    donor_versions: tuple
    training_size: tuple
    target: str
    target_version: frozenset
    items: tuple = field(hash=False)
    selected_indices: dict = field(hash=False)
    """The selected candidate, by item id."""


@dataclass
class ExpectedState:
    """What the workspace should hold, in plain Python."""

    datasets: dict = field(default_factory=lambda: {name: dict(splits) for name, splits in INITIAL_DATASETS.items()})
    cached_ids: dict = field(default_factory=dict)
    requests: dict = field(default_factory=dict)
    selected_prompts: dict = field(default_factory=dict)
    evaluations: list = field(default_factory=list)

    def get_donor_versions(self, splits):
        return tuple((split, get_version(self.datasets["donor"][split])) for split in splits)

    def extract_states(self, model, prompt, limit):
        for name, splits in self.datasets.items():
            for split, items in splits.items():
                sample = take_sample(items, limit)
                self.cached_ids.setdefault((model, prompt), set()).update(item.id for item in sample)
                requests = self.requests.setdefault((model, prompt), defaultdict(int))
                key = (name, split, frozenset(item.id for item in items))
                requests[key] = max(requests[key], len(sample))

    def get_requested_size(self, model, prompt, name, split):
        item_ids = frozenset(item.id for item in self.datasets[name][split])
        return self.requests.get((model, prompt), {}).get((name, split, item_ids))

    def has_current_donor(self, evaluation):
        splits = [split for split, _ in evaluation.donor_versions]
        return evaluation.donor_versions == self.get_donor_versions(splits)

    def list_results(self):
        current_evaluations = [evaluation for evaluation in self.evaluations if self.has_current_donor(evaluation)]
        current_evaluations = [
            evaluation
            for evaluation in current_evaluations
            if evaluation.prompt == self.selected_prompts[evaluation.model]
        ]
        results = {}
        for evaluation in sorted(current_evaluations, key=lambda evaluation: len(evaluation.items)):
            method_key = (evaluation.model, evaluation.method, evaluation.donor)
            sizes = [
                other_evaluation.training_size
                for other_evaluation in current_evaluations
                if (other_evaluation.model, other_evaluation.method, other_evaluation.donor) == method_key
            ]
            is_current = evaluation.target_version == get_version(self.datasets[evaluation.target]["test"])
            if is_current and evaluation.training_size == max(sizes):
                results[*method_key, evaluation.target] = evaluation
        return list(results.values())

    def compute_accuracy(self, evaluation, donor, limit=None):
        """Return the accuracy and the item count, without the items that `donor` trains or validates on."""
        donor_items = [item for split in ("train", "val") for item in self.datasets[donor][split]] if donor else []
        items = [
            item for item in evaluation.items[:limit] if item.id not in {donor_item.id for donor_item in donor_items}
        ]
        outcomes = [evaluation.selected_indices[item.id] == item.label for item in items]
        return (fmean(outcomes) if outcomes else None), len(items)

    def compute_cells(self, evaluations):
        """Return each target's accuracy by model, donor and method, with baselines on each donor's items."""
        cells = defaultdict(dict)
        for evaluation in evaluations:
            trained_evaluations = [
                other_evaluation
                for other_evaluation in evaluations
                if other_evaluation.model == evaluation.model and other_evaluation.donor
            ]
            donor_sizes = [
                len(other_evaluation.items)
                for other_evaluation in trained_evaluations
                if other_evaluation.target == evaluation.target
            ]
            if evaluation.donor or not trained_evaluations:
                cells[evaluation.model, evaluation.donor, evaluation.method][evaluation.target] = self.compute_accuracy(
                    evaluation, evaluation.donor
                )[0]
            elif donor_sizes:
                accuracy, _ = self.compute_accuracy(evaluation, "donor", max(donor_sizes))
                cells[evaluation.model, "donor", evaluation.method][evaluation.target] = accuracy
        return cells


def list_unseen_accuracies(donor, accuracies):
    return [value for target, value in accuracies.items() if target not in (donor, "biased") and value is not None]


prompts, limits = st.sampled_from(list(TEMPLATES)), st.sampled_from([None, 7])
targets = st.sampled_from(list(INITIAL_DATASETS))


class WorkspaceMachine(RuleBasedStateMachine):
    def __init__(self, directory, expected):
        super().__init__()
        self.workspace, self.expected = tsplat.open(directory), expected

    def query_rows(self, sql):
        return [tuple(row.values()) for row in self.workspace.sql(sql).to_pylist()]

    def save_split(self, name, split, items):
        self.expected.datasets[name][split] = items
        add_dataset(self.workspace, name, **self.expected.datasets[name])

    @rule(items=st.sampled_from(REPLACEMENTS))
    def ingest_items(self, items):
        self.save_split("overlapping", "test", items)

    @rule(split_name=st.sampled_from(["donor/train", "donor/test", "overlapping/test", "biased/test"]))
    def relabel_items(self, split_name):
        """Change two labels of the split. A second call restores the previous version."""
        name, split = split_name.split("/")
        items = self.expected.datasets[name][split]
        self.save_split(
            name,
            split,
            [replace(item, labels=make_labels(item.label ^ 1, len(item.labels))) for item in items[:2]] + items[2:],
        )

    @rule(prompt=prompts, limit=limits)
    def extract_states(self, prompt, limit, model="main"):
        tsplat.extract(
            self.workspace, models=model, datasets=list(INITIAL_DATASETS), prompt=prompt, limit=limit, **LOCAL_OPTIONS
        )
        self.expected.extract_states(model, prompt, limit)

    @rule(prompt=prompts, limit=limits, has_donor=st.booleans(), names=st.lists(targets, min_size=1, unique=True))
    def train_grid(self, prompt, limit, has_donor, names, model="main"):
        expected = self.expected
        splits = [(name, "test") for name in names] + [("donor", "train"), ("donor", "val")] * has_donor
        sizes = {key: limit or expected.get_requested_size(model, prompt, *key) for key in splits}
        if None in sizes.values():
            limit = 100
            sizes = dict.fromkeys(sizes, limit)
        samples = {key: take_sample(expected.datasets[key[0]][key[1]], size) for key, size in sizes.items()}
        methods = ["likelihood", TRAINED_METHOD] if has_donor else ["likelihood"]
        arguments = {"models": model, "prompt": prompt, "donors": "donor", "targets": names, "methods": methods}
        cached_ids = expected.cached_ids.get((model, prompt), set())
        if not all(item.id in cached_ids for sample in samples.values() for item in sample):
            with pytest.raises(tsplat.TsplatError, match=r"tsplat\.extract\("):
                tsplat.train_grid(self.workspace, limit=limit, **arguments, **LOCAL_OPTIONS)
            return

        printed_table = str(tsplat.train_grid(self.workspace, limit=limit, **arguments, **LOCAL_OPTIONS))
        evaluations = []
        for name in names:
            items, selected_indices = samples[name, "test"], {}
            for item in items:
                scores = compute_likelihoods(model, prompt, item.context, item.candidates)
                selected_indices[item.id] = scores.index(max(scores))
            target_fields = (name, get_version(expected.datasets[name]["test"]), items, selected_indices)
            evaluations.append(Evaluation(model, prompt, "likelihood", None, (), (), *target_fields))
            if has_donor:
                size = (len(samples["donor", "train"]), len(samples["donor", "val"]))
                versions = expected.get_donor_versions(["train", "val"])
                evaluations.append(Evaluation(model, prompt, TRAINED_METHOD, "donor", versions, size, *target_fields))
        expected.evaluations += evaluations
        expected.selected_prompts[model] = prompt
        self.check_printed_table(printed_table, evaluations, names)

    def check_printed_table(self, printed_table, evaluations, names):
        for (_, donor, method), accuracies in self.expected.compute_cells(evaluations).items():
            cells = next(line.split() for line in printed_table.splitlines() if method in line.split())
            actual = [None if cell == "-" else float(cell) / 100 for cell in cells[cells.index(method) + 1 :]]
            averaged_accuracies, unseen_accuracies = (
                list_unseen_accuracies(None, accuracies),
                list_unseen_accuracies(donor, accuracies),
            )
            means = [
                fmean(averaged_accuracies) if averaged_accuracies else None,
                accuracies.get(donor),
                fmean(unseen_accuracies) if unseen_accuracies else None,
            ]
            assert actual == pytest.approx([*(accuracies[name] for name in names), *means], abs=6e-4), printed_table

    @rule(
        prompt=prompts,
        name=targets,
        limit=limits,
        donor=st.sampled_from([None, "donor"]),
        selected_index=st.integers(0, 3),
    )
    def record_scores(self, prompt, name, limit, donor, selected_index):
        expected = self.expected
        items = take_sample(expected.datasets[name]["test"], limit)
        scores = {item.id: [float(index == selected_index) for index in range(4)] for item in items}
        arguments = {"model": "main", "method": "judge", "target": name, "donor": donor, "prompt": prompt}
        if ("main", prompt) not in expected.cached_ids:
            with pytest.raises(tsplat.TsplatError, match="no such cache"):
                tsplat.record_scores(self.workspace, scores, **arguments)
            return
        tsplat.record_scores(self.workspace, scores, **arguments)
        key = (prompt, "judge", donor, name)
        other_evaluations = [
            evaluation
            for evaluation in expected.evaluations
            if (evaluation.prompt, evaluation.method, evaluation.donor, evaluation.target) != key
        ]
        versions = expected.get_donor_versions(["train"] if donor else [])
        target_fields = (
            name,
            get_version(expected.datasets[name]["test"]),
            items,
            dict.fromkeys(scores, selected_index),
        )
        expected.evaluations = [
            *other_evaluations,
            Evaluation("main", prompt, "judge", donor, versions, (), *target_fields),
        ]

    @rule()
    def evaluate_detector(self):
        """Evaluate a detector on the other model's unselected cache, which must not change the views."""
        query = "SELECT run_id FROM runs WHERE model = 'main' AND prompt = 'bare' AND path IS NOT NULL"
        tsplat.evaluate(
            self.workspace, min(self.query_rows(query))[0], models="other", targets="donor", **LOCAL_OPTIONS
        )

    @rule(prompt=prompts)
    def remove_cache(self, prompt):
        query = f"SELECT DISTINCT cache_id FROM all_extractions WHERE model = 'main' AND prompt = '{prompt}'"
        cache_ids = self.query_rows(query)
        assert len(cache_ids) == (("main", prompt) in self.expected.cached_ids)
        for (cache_id,) in cache_ids:
            tsplat.remove(self.workspace, cache_id)
            del self.expected.cached_ids["main", prompt], self.expected.requests["main", prompt]

    @invariant()
    def check_views(self):
        results = self.expected.list_results()
        expected_results = {}
        for evaluation in results:
            accuracy, item_count = self.expected.compute_accuracy(evaluation, evaluation.donor)
            values = (evaluation.prompt, pytest.approx(accuracy), item_count, evaluation.target == "biased")
            expected_results[evaluation.model, evaluation.method, evaluation.donor, evaluation.target] = values
        rows = self.query_rows("SELECT model, method, donor, target, prompt, accuracy, n_items, excluded FROM results")
        assert {row[:4]: row[4:] for row in rows} == expected_results and len(rows) == len(results)

        expected_transfer = {}
        for (model, donor, method), accuracies in self.expected.compute_cells(results).items():
            unseen_accuracies = list_unseen_accuracies(donor, accuracies)
            expected_transfer[model, donor, method] = (
                pytest.approx(accuracies.get(donor)),
                approximate_mean(unseen_accuracies),
                len(unseen_accuracies),
            )
        rows = self.query_rows("SELECT model, donor, method, id_accuracy, ood_accuracy, n_targets FROM transfer")
        assert {row[:3]: row[3:] for row in rows} == expected_transfer and len(rows) == len(expected_transfer)


def test_random_job_sequences_agree_with_the_model(tmp_path):
    initial_workspace = tsplat.open(tmp_path / "initial", create=True)
    aliases = [f'{name} = "{save_model("llama", tmp_path / name, seed)}"' for name, seed in MODEL_SEEDS.items()]
    (tmp_path / "initial/tsplat.toml").write_text("\n".join(["[models]", *aliases]))
    for name, splits in INITIAL_DATASETS.items():
        add_dataset(initial_workspace, name, **splits)
    machine = WorkspaceMachine(initial_workspace.location, ExpectedState())
    for prompt in TEMPLATES:
        machine.extract_states(prompt, None, model="other")
        machine.extract_states(prompt, 7)
    machine.train_grid("qa", None, False, ["donor"], model="other")
    machine.train_grid("bare", None, True, list(INITIAL_DATASETS))

    def create_machine():
        directory = shutil.copytree(initial_workspace.location, mkdtemp(dir=tmp_path), dirs_exist_ok=True)
        return WorkspaceMachine(directory, deepcopy(machine.expected))

    options = settings(
        max_examples=int(os.environ.get("TSPLAT_TEST_SEQUENCES", 3)),
        stateful_step_count=10,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(create_machine, settings=options)
