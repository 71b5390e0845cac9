"""Applies the example in docs/benchmarks.md to a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tsplat
from tiny import REPOSITORY_ROOT

PROGRAM = """
import json, pathlib
from tsplat.data.benchmarks import load_benchmark
(item,) = load_benchmark("my-set", pathlib.Path("data")).splits["test"].items
print(json.dumps([item.context, item.candidates, item.label]))
"""


@pytest.fixture
def new_module(tmp_path):
    """The path of the documented module, in a copy of the package whose registry has the documented line."""
    section = (REPOSITORY_ROOT / "docs/benchmarks.md").read_text().partition("## Adding a benchmark")[2]
    module_source, registry_line = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    module_path, registry_path = (tmp_path / path for path in re.findall(r"`platform/(\S+\.py)`", section))
    shutil.copytree(Path(tsplat.__file__).parent, tmp_path / "tsplat", ignore=shutil.ignore_patterns("__pycache__"))
    module_path.write_text(module_source)
    list_start = "_MODULE_NAMES = (\n"
    registry_path.write_text(registry_path.read_text().replace(list_start, list_start + registry_line))
    return module_path


def run_program(directory):
    environment = os.environ | {"PYTHONPATH": str(directory), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=120)


def test_one_module_and_one_registry_line_add_a_benchmark(new_module, tmp_path):
    data_file = tmp_path / "data/my-set/dev.jsonl"
    data_file.parent.mkdir(parents=True)
    data_file.write_text(json.dumps({"question": " Sky? ", "options": ["red", "blue"], "answer": "B"}))
    process = run_program(tmp_path)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == ["Sky?", ["red", "blue"], 1]


def test_a_duplicate_name_is_rejected(new_module, tmp_path):
    new_module.write_text(new_module.read_text().replace('"my-set"', '"mmlu"'))
    assert "defines 'mmlu', which is already registered" in run_program(tmp_path).stderr
