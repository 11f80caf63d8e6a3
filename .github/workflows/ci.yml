name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make lint
      - run: make test
      - run: make wine

  # Without QEMU and the TOSA tools: compiling, building, saving and loading.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      CI: ""
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: pip install --constraint constraints.txt ".[dev,examples,int8,wasm]"
      - run: >-
          pytest --quiet --numprocesses auto
          tests/c/test_corpus.py tests/capture/test_state.py tests/runtime/test_model.py
          tests/cli/test_commands.py tests/test_interface.py tests/runtime/test_webassembly.py
