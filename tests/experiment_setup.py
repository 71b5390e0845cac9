"""Cached datasets and documentation examples, for the tests of training and evaluation."""

import re

from tiny import REPOSITORY_ROOT, add_dataset, fill_cache, make_random_items


def read_code_blocks(page, language="python"):
    """Return the fenced code blocks in `language` of the file `page` in docs/."""
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / "docs" / page).read_text(), re.DOTALL)


def add_cached_datasets(workspace, model, *names, **options):
    """Add and extract a dataset of 40 training and 20 test items for each name. `options` go to `extract`."""
    for index, name in enumerate(names):
        add_dataset(workspace, name, train=make_random_items(40, 2 * index), test=make_random_items(20, 2 * index + 1))
        fill_cache(workspace, model, name, shard_items=100, **options)
