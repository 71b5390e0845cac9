"""One module for each benchmark or family of benchmarks. Each defines `BENCHMARKS`, and is listed in `registry.py`."""
