import contextlib
import io
import os
import sys

import pytest
import torch
from hypothesis import settings

from tiny import REPOSITORY_ROOT, save_model
from tsplat.workspace import Workspace
from tsplat_jobs.cli import main as cli
from tsplat_jobs.executor.ray_executor import RayExecutor

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

for variable in ("TSPLAT_WORKSPACE", "TSPLAT_DATA_DIR", "RAY_ADDRESS"):
    os.environ.pop(variable, None)


@pytest.fixture(autouse=True)
def seeded_torch():
    """Seed torch before each test, so that random tensors do not depend on test order."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def shared_data():
    directory = REPOSITORY_ROOT.parent / "shared/data"
    if not directory.is_dir():
        pytest.skip("needs the benchmarks' files")
    return directory


@pytest.fixture(scope="module")
def ray():
    """A private Ray, which the jobs of a whole test module reuse."""
    with RayExecutor() as executor:
        yield executor.ray


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "workspace", create=True)


class Command:
    """Runs the `tsplat` command in this process, on one workspace. `executor` is its default for `--executor`."""

    def __init__(self, workspace, executor="local"):
        self.workspace, self.executor = workspace, executor

    def __call__(self, *arguments, code=0):
        """Return standard output or, if the expected exit `code` is not 0, standard error."""
        if (
            arguments[0] in ("generate", "extract", "train-grid", "study", "evaluate", "verify")
            and "--executor" not in arguments
        ):
            arguments = (*arguments, "--executor", self.executor)
        stdout, stderr = io.StringIO(), io.StringIO()
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            pytest.raises(SystemExit) as exit_info,
        ):
            patch.setattr(sys, "argv", ["tsplat", *map(str, arguments), "--workspace", self.workspace.location])
            patch.setattr(cli.signal, "signal", lambda *_: None)
            cli.main()
        self.out, self.err = stdout.getvalue(), stderr.getvalue()
        assert exit_info.value.code == code, self.out + self.err
        return self.err if code else self.out

    def query_rows(self, query, *parameters):
        return [tuple(row.values()) for row in self.workspace.sql(query, *parameters).to_pylist()]


@pytest.fixture
def tsplat(workspace):
    return Command(workspace)


@pytest.fixture(scope="module")
def module_tsplat(tmp_path_factory):
    return Command(Workspace(tmp_path_factory.mktemp("module") / "workspace", create=True))
