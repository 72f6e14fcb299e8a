name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    # The macOS runner is a virtual machine whose GPU lacks features of a real one, and this job has never run there.
    continue-on-error: ${{ startsWith(matrix.os, 'macos') }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements*.lock
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ runner.os }}-${{ hashFiles('tests/support.py') }}
      - name: Prepare Linux
        if: runner.os == 'Linux'
        # The index has torch without CUDA. The packages run the kernels of other processors.
        run: |
          echo "PIP_FIND_LINKS=https://download.pytorch.org/whl/cpu/torch/" >> "$GITHUB_ENV"
          sudo apt-get update -qq
          sudo apt-get install -y -qq g++-aarch64-linux-gnu qemu-user libsimde-dev
      - name: Prepare macOS
        if: runner.os == 'macOS'
        run: brew install llama.cpp
      - run: scripts/test
      - run: scripts/test -m slow
