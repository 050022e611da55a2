name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11" }
          # nes-py has wheels for Windows only from Python 3.13.
          - { os: windows-latest, python: "3.13" }
          - { os: macos-latest, python: "3.12" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install torch without CUDA's 3 GB
        if: runner.os == 'Linux'
        run: pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
      - name: Install
        run: pip install --constraint constraints.txt --editable ".[dev,mario,plot,hub,onnx,minari,wandb,mlflow]"
      - name: Lint
        if: runner.os == 'Linux'
        run: make lint BIN="$(dirname "$(command -v python)")"
      - name: Test
        run: python -m pytest --numprocesses 2 --dist worksteal -m "windows or not slow and not compiled"
      - name: Test slowly
        if: runner.os == 'Linux'
        run: python -m pytest --numprocesses 2 --dist worksteal -m "slow and not windows"
