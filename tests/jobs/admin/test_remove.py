"""`ingest` and `remove` must not modify unrelated files, given unsafe names or symlinks."""

from pathlib import Path

import pytest

from tiny import add_dataset, fill_cache, make_random_items, make_random_rows, write_jsonl
from tsplat.io.heartbeat import maintain_heartbeat


@pytest.mark.parametrize("name", ["../x", "a'; DROP TABLE items; --", "all", "arc-easy"])
def test_ingest_refuses_an_unsafe_or_reserved_name(tsplat, tmp_path, name):
    ingest_command = ("ingest", "--file", write_jsonl(tmp_path / "rows.jsonl", make_random_rows(3)), "--name")
    tsplat(*ingest_command, "mine")
    expected_files = tsplat.workspace.storage.list_sizes("")
    assert name in tsplat(*ingest_command, name, code=1)
    assert tsplat.workspace.storage.list_sizes("") == expected_files


def test_remove_does_not_interpret_a_name_as_a_path_pattern_or_sql(tsplat, llama):
    add_dataset(tsplat.workspace, "mine", test=make_random_items(5))
    cache = fill_cache(tsplat.workspace, llama, "mine")
    expected_files = tsplat.workspace.storage.list_sizes("")
    names = [".", "..", "../x", "*", "%", ".*", "all", "' OR '' = '", "a'; DROP TABLE items; --"]
    for name in [*names, cache.directory, f"../{cache.directory}", f"{cache.id}/.."]:
        assert "names 0 caches" in tsplat("remove", name, "--yes", code=1), name
        assert tsplat.workspace.storage.list_sizes("") == expected_files, name
    tsplat("remove", cache.id, "--yes")
    assert not tsplat.workspace.storage.list_sizes(cache.directory)


def test_remove_preserves_active_writers_files_and_symlink_targets(tsplat, llama, tmp_path):
    workspace = tsplat.workspace
    add_dataset(workspace, "mine", test=make_random_items(5))
    directory = fill_cache(workspace, llama, "mine").directory
    (tmp_path / "outside").mkdir()
    (outside_file := tmp_path / "outside/file").write_text("kept")
    Path(workspace.location, directory, "link").symlink_to(outside_file.parent)
    with maintain_heartbeat(workspace.storage, "extract") as writer:
        workspace.storage.write_files({f"{directory}/{name}-1.zarr/zarr.json": b"{}" for name in (writer, "dead")})
        tsplat("remove", "--leftovers", "--yes")
        assert workspace.storage.exists(f"{directory}/{writer}-1.zarr") and not workspace.storage.exists(
            f"{directory}/dead-1.zarr"
        )
    assert "0 corrupt" in tsplat("verify")
    tsplat("remove", llama, "--yes")
    assert (
        outside_file.read_text() == "kept"
        and not workspace.storage.list_sizes(directory)
        and not tsplat.query_rows("FROM extractions")
    )
