# Each target installs what it needs into .venv, at the versions in requirements/.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-whole bench claims test-gpu bench-gpu

demo: $(VENV)/demo.installed
	$(BIN)/python examples/digits.py out/digits.png

# These run twice: reading the hosts' structs, and through public attributes alone.
SHARED_TESTS := rules layouts sparse around_the_step bad_input buckets torch numpy backward \
	checkpoints user_state one_import stateful
NOT_TWICE := not five_thousand and not own_table
PYTEST = $(BIN)/pytest -q -n 2 --dist worksteal $(SAMPLE)
# Otherwise each process that a test starts would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

# `test` takes a sample of each grid of cases, and `test-whole` runs them all.
test: SAMPLE := --sample --hypothesis-profile=sample
test test-whole: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy & $(PYTEST) && wait $$!
	$(PYTEST) --public -m 'not triton and not large' -k '$(NOT_TWICE)' \
		$(SHARED_TESTS:%=tests/test_%.py)

# `make bench SUITES="adamw formats"` runs only those. DeepSpeed finds ninja on PATH.
bench: $(VENV)/bench.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m benchmarks $(SUITES)

claims: $(VENV)/test.installed
	$(BIN)/python -m claims $(CLAIMS)

# These two install nothing: they use the torch, Triton, Numba and pytest that PYTHON has.
GPU_TESTS := rules layouts sparse around_the_step formats triton trial stages cuda

test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA device.')"
	PYTHONPATH=src $(PYTHON) -m pytest -q -m gpu $(GPU_TESTS:%=tests/test_%.py)

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu $(SUITES)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c requirements/versions.txt uv

$(VENV)/%.installed: pyproject.toml $(wildcard requirements/*.txt) | $(BIN)/uv
	DS_BUILD_OPS=0 $(BIN)/uv pip install -q -p $(BIN)/python -c requirements/versions.txt \
		-r requirements/$*.txt -e .
	touch $@
