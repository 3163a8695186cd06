# The make targets of .ci/run, each on a runner of its own.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow, test-triton, test-faults, test-build, test-deploy]
    env:
      # The pins of .ci/run.
      PIP_ARGS: >-
        torch==2.13.0 triton==3.6.0 nvidia-cuda-nvrtc~=13.0.0
        --extra-index-url https://download.pytorch.org/whl/cpu
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Reuse compiled kernels
        if: matrix.target == 'test-build'
        uses: actions/cache@v4
        with:
          path: ~/.triton/cache
          key: triton-${{ hashFiles('kernels/**') }}
          restore-keys: triton-
      - run: make install

      - if: matrix.target != 'test-deploy'
        run: |
          sudo apt-get update -qq && sudo apt-get install -qq -y strace
          make "$TARGET"

      - if: matrix.target == 'test-deploy'
        uses: mamba-org/setup-micromamba@v2
      - if: matrix.target == 'test-deploy'
        run: |
          tools=$RUNNER_TEMP/tools
          sudo env "PATH=$tools/bin:$PATH:/usr/sbin" .ci/install-tools "$tools"
          sudo env "PATH=$tools/bin:$PATH" CI=1 make "$TARGET"
