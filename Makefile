PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Each of the many processes that Ray starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all check

demo: .venv/ready
	$(BIN)/tsplat demo

# Three workers keep two cores busy while Ray tests wait. A spinning thread would take a core from another.
# The slowest come first in path order.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder

test: .venv/ready
	$(PYTEST) -m 'not cluster'

# Adds the tests on several Ray nodes, with killed processes, a full disk and an autoscaler.
test-all: .venv/ready
	$(PYTEST)

check: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: .python-version pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q -c constraints.txt uv
	$(BIN)/uv pip install -q --python $(BIN)/python -c constraints.txt -e '.[dev]'
	touch $@
