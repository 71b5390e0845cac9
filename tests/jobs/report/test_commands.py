"""The commands that the report suggests repeat the settings of the user's runs."""

import shlex

from tiny import add_dataset, fill_cache, make_random_items
from tsplat_jobs.report.sections import build_sections
from tsplat_jobs.results.caches import choose_caches


def test_suggested_commands_select_the_users_runs(tsplat, llama):
    workspace = tsplat.workspace
    for seed, (name, item_count) in enumerate({"large": 20, "small": 8, "unused": 8}.items()):
        splits = {"train": make_random_items(item_count, seed), "test": make_random_items(item_count, seed + 10)}
        add_dataset(workspace, name, **splits, val=make_random_items(4, seed + 20))
        fill_cache(workspace, llama, name, prompt="qa")
    fill_cache(workspace, llama, "unused")
    shared_options = ("--prompt", "qa", "--targets", "large,small", "--methods", "direction", "--test-limit", 9)
    tsplat("train-grid", *shared_options, "--donors", "large,small", "--seeds", 3, "--epochs", 1, "--train-limit", 12)
    tsplat("train-grid", *shared_options, "--donors", "large+small", "--seeds", 0, "--epochs", 2, "--train-limit", 10)

    sections = build_sections(workspace.catalog, choose_caches(workspace.catalog))
    commands = {section.name: [shlex.split(command)[1:] for command in section.commands] for section in sections}
    options = [dict(zip(command[2::2], command[3::2], strict=True)) for command in commands["depth"]]
    flags = ("--donors", "--epochs", "--seeds", "--train-limit", "--test-limit", "--workspace")
    assert [[command_options[flag] for flag in flags] for command_options in options] == [
        ["large,small", "1", "3", "12", "9", workspace.location],
        ["large+small", "2", "0", "10", "9", workspace.location],
    ]
    # Any difference in cache, donor, limit, seed or epochs would be a run or an evaluation that does not exist yet.
    for command in commands["training"]:
        assert "0 to train, 0 to score" in tsplat(*command, "--methods", "direction", "--dry-run")
    assert "to train" in tsplat(*commands["depth"][0], "--dry-run")
