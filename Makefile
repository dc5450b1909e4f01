# Each target installs what it needs into .venv, at the versions in requirements/.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test bench claims test-gpu bench-gpu

demo: $(VENV)/demo.installed
	$(BIN)/python examples/digits.py out/digits.png

# These run twice: reading the hosts' structs, and through public attributes alone.
SHARED_TESTS := rules layouts sparse around_the_step bad_input buckets torch numpy backward \
	checkpoints user_state one_import stateful
NOT_TWICE := not five_thousand and not own_table
# XLA compiles sooner with these flags. The tests of how it rounds, and the manual's, go without.
QUICK_XLA := --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1
PLAIN_XLA := tests/test_optax_chains.py tests/test_manual.py
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

test: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy & XLA_FLAGS="$(QUICK_XLA)" $(PYTEST) $(PLAIN_XLA:%=--ignore=%) && wait $$!
	$(PYTEST) --public -m 'not triton and not large' -k '$(NOT_TWICE)' $(PLAIN_XLA) \
		$(SHARED_TESTS:%=tests/test_%.py)

# `make bench SUITES="adamw formats"` runs only those. DeepSpeed finds ninja on PATH.
bench: $(VENV)/bench.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m benchmarks $(SUITES)

claims: $(VENV)/test.installed
	$(BIN)/python -m claims $(CLAIMS)

# These two install nothing: they use the torch, Triton, Numba and pytest that PYTHON has.
GPU_TESTS := rules layouts sparse around_the_step formats triton trial stages

test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA device.')"
	PYTHONPATH=src $(PYTHON) -m pytest -q -m gpu $(GPU_TESTS:%=tests/test_%.py)

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml $(wildcard requirements/*.txt) | $(BIN)/pip
	DS_BUILD_OPS=0 $(BIN)/pip install -q --no-compile -c requirements/versions.txt -r requirements/$*.txt -e .
	touch $@
