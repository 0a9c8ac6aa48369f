name: gradcheck

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      gpu:
        description: Also run on the GPU runner
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: pyproject.toml
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.8
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - run: .ci/run
      - name: Fill the step summary
        if: always() && hashFiles('reports/latest/summary.md') != ''
        run: cat reports/latest/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: reports-cpu
          path: reports/latest

  # Start this job by hand, or set the repository variable GRADCHECK_GPU=true to run on every push.
  # It never runs for pull requests. The runner's python3 must have torch and Transformer Engine.
  gpu:
    if: inputs.gpu || (vars.GRADCHECK_GPU == 'true' && github.event_name == 'push')
    runs-on: ${{ vars.GRADCHECK_GPU_RUNNER || 'gpu' }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        config: [default, megatron, full, known-defects]
    steps:
      - uses: actions/checkout@v5
      - run: make verify CONFIG=configs/${{ matrix.config }}.toml ARGS="--device cuda"
      - name: Fill the step summary
        if: always() && hashFiles('reports/latest/summary.md') != ''
        run: cat reports/latest/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: reports-gpu-${{ matrix.config }}
          path: reports/latest
      # The tests do not depend on the config, so only one job of the matrix runs them.
      - name: Run the GPU tests
        if: ${{ !cancelled() && matrix.config == 'default' }}
        run: make test TEST_GROUP=test ARGS="-m gpu"
