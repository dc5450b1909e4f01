name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: make test

  # Triton and DeepSpeed are for Linux, so the others run the CPU engine's own tests.
  others:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: pip install ".[torch,optax,scipy,bfloat16]" pytest hypothesis
      - run: python -m adamite check --no-timings
      - run: >-
          pytest -q --sample -m "not triton and not large" tests/test_rules.py
          tests/test_formats.py tests/test_layouts.py tests/test_sparse.py tests/test_numpy.py
          tests/test_checkpoints.py
