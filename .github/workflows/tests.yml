name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: pipx run tox -e lint
      - run: go run github.com/rhysd/actionlint/cmd/actionlint@v1.7.12

  tests:
    name: ${{ matrix.tox }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { tox: py311-core, python: "3.11" }
          - { tox: py312-core, python: "3.12" }
          - { tox: py313-core, python: "3.13" }
          - { tox: lowest-core, python: "3.11" }
          - { tox: torch, python: "3.11" }
          - { tox: tensorflow, python: "3.11" }
          - { tox: mindspore, python: "3.11" }
          - { tox: backends, python: "3.11" }
    env:
      MLCONFORM_REQUIRE_CHROMIUM: 1
      MLCONFORM_REQUIRE_CLANG: 1
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install -y clang-19 llvm-19
      - name: Allow user namespaces, for Chromium and for the test of two TensorFlow workers
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: pip install tox && tox -e ${{ matrix.tox }}

  list-targets:
    runs-on: ubuntu-24.04
    outputs:
      targets: ${{ steps.list.outputs.targets }}
      latest: ${{ steps.list.outputs.latest }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install tox-uv
      - id: list
        shell: bash
        run: |
          as_json() { jq --raw-input . | jq --slurp --compact-output .; }
          targets=$(tox list --no-desc -m targets | as_json)
          latest=$(tox list --no-desc -m latest | as_json)
          printf 'targets=%s\nlatest=%s\n' "$targets" "$latest" >> "$GITHUB_OUTPUT"

  targets:
    name: ${{ matrix.tox }}
    needs: list-targets
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        tox: ${{ fromJSON(needs.list-targets.outputs.targets) }}
    env:
      MLCONFORM_KEEP_REPORTS: ${{ github.workspace }}/reports
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install tox && tox -e ${{ matrix.tox }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: reports-${{ matrix.tox }}
          path: reports

  scoreboard:
    needs: targets
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v7
        with:
          pattern: reports-*
          merge-multiple: true
          path: reports
      - run: >-
          pipx run --spec . mlconform compare reports/*.json
          --html scoreboard.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        with:
          name: scoreboard
          path: scoreboard.html

  # These pin little, so a release of another package can break them. They hold up no pull request.
  weekly:
    name: ${{ matrix.tox }}
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        tox: [together, newest-torch, example, replay, lowest-torch, lowest-tensorflow, lowest-mindspore]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install tox && tox -e ${{ matrix.tox }}

  latest:
    name: ${{ matrix.tox }}
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    needs: list-targets
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        tox: ${{ fromJSON(needs.list-targets.outputs.latest) }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: >-
          pip install tox && tox -e ${{ matrix.tox }} --
          --json latest.json --html latest.html --markdown "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.tox }}
          path: latest.*

  # Never for a pull request, whose code would run on your own machine.
  gpu:
    if: vars.HAS_GPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
      - run: |
          python3 -m venv "$RUNNER_TEMP/env"
          "$RUNNER_TEMP/env/bin/pip" install tox
          "$RUNNER_TEMP/env/bin/tox" -e gpu -- gpu-reports
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: gpu-reports
          path: gpu-reports
