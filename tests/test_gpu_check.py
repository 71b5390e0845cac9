"""The script that runs on a stock GPU image."""

import subprocess
import sys

from tiny import REPOSITORY_ROOT


def test_the_gpu_check_passes_on_tiny_shapes_without_the_other_libraries():
    code = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['ray', 'zarr', 'duckdb'])); "
        "sys.argv[1:] = ['--tiny']; runpy.run_path('gpu_check.py', run_name='__main__')"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY_ROOT / "benchmarks", text=True)
    assert output.count("token saving") == output.count("gradients differ") == 3
    assert output.count("with 8 bits") == output.count("a group of 4 runs") == 3
