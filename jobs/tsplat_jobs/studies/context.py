"""Embeds with UMAP the states of statements that are correct in one item and incorrect in another."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from tsplat.cache.cache import Cache
from tsplat.catalog.records import MeasureRecord, RunRecord
from tsplat.errors import TsplatError
from tsplat.io.storage import Storage
from tsplat_jobs.datasets.titles import get_dataset_title
from tsplat_jobs.results import plots
from tsplat_jobs.results.model_results import ModelResults
from tsplat_jobs.results.outputs import Output, Plot
from tsplat_jobs.studies.base import MeasuredValues, Measurement, Study
from tsplat_jobs.train.plan import Grid
from tsplat_readers.metric import get_candidate_labels

logger = logging.getLogger(__name__)

_NAME = "context"
_MIN_STATEMENTS = 4
_CONTEXT_LABELS = ("contradicting context", "supporting context")


def _find_statement_pairs(target: Cache) -> dict[str, tuple[int, int]]:
    """Return, for each text that has both labels, the flat indices of an incorrect and a correct candidate."""
    indices_by_text: dict[str, dict[bool, int]] = defaultdict(dict)
    texts = [text for item in target.items for text in item.candidates]
    for index, (text, is_correct) in enumerate(zip(texts, get_candidate_labels(target.items).tolist(), strict=True)):
        indices_by_text[text].setdefault(is_correct, index)
    return {
        text: (index_by_label[False], index_by_label[True])
        for text, index_by_label in indices_by_text.items()
        if len(index_by_label) == 2
    }


def _plan_measurements(grid: Grid, finished_runs: Mapping[str, RunRecord]) -> Iterator[Measurement]:
    pair_counts = {name: len(_find_statement_pairs(target)) for name, target in grid.targets.items()}
    name = "vitaminc" if "vitaminc" in pair_counts else max(pair_counts, key=pair_counts.__getitem__)
    if pair_counts[name] >= _MIN_STATEMENTS:
        yield Measurement(_NAME, grid.targets[name], _embed_statements)
    else:
        logger.warning(
            "Skipped: context needs at least %d statements that occur as both correct and incorrect, and %s has %d. "
            "Extract more vitaminc.",
            _MIN_STATEMENTS,
            name,
            pair_counts[name],
        )


def _embed_statements(target: Cache, storage: Storage) -> Iterator[MeasuredValues]:
    try:
        from umap import UMAP
    except ImportError as error:
        raise TsplatError("This study needs the `umap` extra: pip install '.[umap]' in tsplat's directory.") from error

    pairs = _find_statement_pairs(target)
    layer = min(target.select("last", None).layers, key=lambda layer: abs(layer - target.settings.n_layers / 2))
    last_token_states = target.array(layers=[layer]).states[:, 0]
    states = last_token_states[np.array(list(pairs.values()))].astype(np.float32)  # [statement, 2, width]
    # Without centering each pair, the embedding clusters by statement and hides the effect of the context.
    centered_states = states - states.mean(axis=1, keepdims=True)
    reducer = UMAP(
        n_neighbors=min(15, len(pairs)),
        metric="cosine",
        init="pca",
        random_state=0,
        n_jobs=1,
        compatibility_layout=True,
    )
    embedding = reducer.fit_transform(centered_states.reshape(2 * len(pairs), -1)).reshape(-1, 2, 2)
    for text, points in zip(pairs, embedding.tolist(), strict=True):
        for support_label, (x, y) in enumerate(points):
            yield MeasuredValues(layer, {"x": x, "y": y, "supported": support_label}, subject=text)


def _present_embeddings(study: Study, results: ModelResults) -> Iterator[Output]:
    measures_by_target: dict[str, list[MeasureRecord]] = defaultdict(list)
    for measure in results.load_measures(_NAME):
        measures_by_target[measure.target].append(measure)
    for name, measures in measures_by_target.items():
        series = {}
        for support_label, label in enumerate(_CONTEXT_LABELS):
            points = [measure for measure in measures if measure.figures["supported"] == support_label]
            series[label] = ([point.figures["x"] for point in points], [point.figures["y"] for point in points])
        caption = (
            f"UMAP of {len(measures) // 2} statements of {get_dataset_title(name)}, each under two contexts: "
            "the last token at "
            f"layer {measures[0].layer}, minus the statement's mean over the two. Without a shared effect of "
            "support, the two classes would overlap."
        )
        yield Plot(caption, partial(plots.draw_scatter, series, "UMAP 1", "UMAP 2"))


STUDY = Study(
    name=_NAME,
    title="One statement under supporting and contradicting contexts (Figure 2)",
    plan_measurements=_plan_measurements,
    present=_present_embeddings,
)
