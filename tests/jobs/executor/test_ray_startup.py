"""Starting a private Ray instance."""

import sys

import pytest

from tsplat.errors import TsplatError
from tsplat_jobs.executor.ray_executor import RayExecutor
from tsplat_jobs.executor.ray_startup import connect_to_cluster, restrict_to_loopback


@pytest.mark.skipif(sys.platform != "linux", reason="Ray reads TMPDIR only on Linux")
def test_ray_starts_under_a_long_tmpdir_and_keeps_its_logs_there(tmp_path, monkeypatch):
    temp_directory = tmp_path / ("x" * 120)
    temp_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temp_directory))
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    with RayExecutor() as executor:
        ray = executor.ray
        assert ray.get(ray.remote(lambda: 1 + 1).remote()) == 2
    assert list(temp_directory.glob("ray/session_2*/logs/raylet.out"))


def test_a_process_that_is_restricted_to_loopback_refuses_a_remote_cluster(monkeypatch):
    with restrict_to_loopback():
        monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("ray.init was called"))
    with pytest.raises(TsplatError, match="new process"), connect_to_cluster("head.invalid:6379"):
        pass
