name: test
on: [push, pull_request]
permissions:
  contents: read
env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
jobs:
  linux:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - run: .ci/run

  # The other test files send POSIX signals, or use Linux's devices and limits.
  laptops:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --constraint constraints.txt . pytest hypothesis
      - run: gcnn-lm train --config demo --train.max_steps 50 --out runs/demo
      - run: gcnn-lm evaluate runs/demo
      - run: gcnn-lm generate runs/demo --seed 1
      - run: pytest -q tests/test_model.py tests/test_mixers.py tests/test_heads.py tests/test_evaluation.py tests/test_scoring.py tests/test_plugins.py
