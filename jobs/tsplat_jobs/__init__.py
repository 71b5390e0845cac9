"""The jobs, their executors, the Python API and the `tsplat` command."""
