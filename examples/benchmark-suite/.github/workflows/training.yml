# Written by `traingate workflow`. Change the suite file and generate it again, rather than edit it.
# To gate merging, make `verdict` a required check.
name: benchmark-suite
on:
  pull_request:
    branches:
      - master
  schedule:
    - cron: 0 0 * * SUN
  release:
    types:
      - published
  workflow_dispatch:
permissions:
  contents: read
concurrency:
  group: ${{ github.workflow }}-${{ github.event_name == 'workflow_dispatch' && github.run_id || github.event.schedule || github.ref }}
  cancel-in-progress: true
defaults:
  run:
    shell: bash
jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      legs: ${{ steps.legs.outputs.legs }}
      test-cuda: ${{ steps.legs.outputs.test-cuda }}
      test-rocm: ${{ steps.legs.outputs.test-rocm }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - id: traingate-python
        uses: actions/setup-python@v6
        with:
          python-version: '3.12'
          update-environment: false
      - name: Install traingate
        env:
          PYTHON: ${{ steps.traingate-python.outputs.python-path }}
          SOURCE: ${{ vars.TRAINGATE_INSTALL }}
        run: |
          : "${SOURCE:?Set the repository variable TRAINGATE_INSTALL to a pip requirement for traingate.}"
          "$PYTHON" -m venv "$RUNNER_TEMP/traingate/venv"
          "$RUNNER_TEMP/traingate/venv/bin/pip" install --quiet -- "$SOURCE"
          # Only the command goes on PATH, so that the tests keep their own Python.
          mkdir -p "$RUNNER_TEMP/traingate/bin"
          ln -sf ../venv/bin/traingate "$RUNNER_TEMP/traingate/bin/traingate"
          echo "$RUNNER_TEMP/traingate/bin" >> "$GITHUB_PATH"
      - id: legs
        name: Decide which legs have tests
        run: traingate workflow --legs >> "$GITHUB_OUTPUT"
  test-cuda:
    name: cuda
    needs:
      - plan
    if: needs.plan.outputs.test-cuda == 'true' && (!github.event.pull_request || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on:
      - self-hosted
      - cuda
    strategy:
      fail-fast: false
      matrix:
        include:
          - target: cuda
            arch: cuda
    env:
      TRAINGATE_TARGET: ${{ matrix.target }}
      TRAINGATE_ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - id: traingate-python
        uses: actions/setup-python@v6
        with:
          python-version: '3.12'
          update-environment: false
      - name: Install traingate
        env:
          PYTHON: ${{ steps.traingate-python.outputs.python-path }}
          SOURCE: ${{ vars.TRAINGATE_INSTALL }}
        run: |
          : "${SOURCE:?Set the repository variable TRAINGATE_INSTALL to a pip requirement for traingate.}"
          "$PYTHON" -m venv "$RUNNER_TEMP/traingate/venv"
          "$RUNNER_TEMP/traingate/venv/bin/pip" install --quiet -- "$SOURCE"
          # Only the command goes on PATH, so that the tests keep their own Python.
          mkdir -p "$RUNNER_TEMP/traingate/bin"
          ln -sf ../venv/bin/traingate "$RUNNER_TEMP/traingate/bin/traingate"
          echo "$RUNNER_TEMP/traingate/bin" >> "$GITHUB_PATH"
      - name: Run the tests
        run: exec traingate run --event --out "$RUNNER_TEMP/traingate/runs/test-cuda/$GITHUB_RUN_ATTEMPT"
      - name: Cancel what still runs
        if: cancelled() || failure()
        run: |
          if [ -d "$RUNNER_TEMP/traingate/runs/test-cuda/$GITHUB_RUN_ATTEMPT" ]; then
            exec traingate cancel "$RUNNER_TEMP/traingate/runs/test-cuda/$GITHUB_RUN_ATTEMPT"
          fi
      - name: Keep the reports and logs
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: benchmark-suite-run-test-cuda-${{ github.run_attempt }}
          path: ${{ runner.temp }}/traingate/runs
          include-hidden-files: true
  test-rocm:
    name: rocm
    needs:
      - plan
    if: needs.plan.outputs.test-rocm == 'true' && (!github.event.pull_request || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on:
      - self-hosted
      - rocm
    strategy:
      fail-fast: false
      matrix:
        include:
          - target: rocm
            arch: rocm
    env:
      TRAINGATE_TARGET: ${{ matrix.target }}
      TRAINGATE_ARCH: ${{ matrix.arch }}
      TRAINGATE_EXCLUDE: unsupported-rocm
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - id: traingate-python
        uses: actions/setup-python@v6
        with:
          python-version: '3.12'
          update-environment: false
      - name: Install traingate
        env:
          PYTHON: ${{ steps.traingate-python.outputs.python-path }}
          SOURCE: ${{ vars.TRAINGATE_INSTALL }}
        run: |
          : "${SOURCE:?Set the repository variable TRAINGATE_INSTALL to a pip requirement for traingate.}"
          "$PYTHON" -m venv "$RUNNER_TEMP/traingate/venv"
          "$RUNNER_TEMP/traingate/venv/bin/pip" install --quiet -- "$SOURCE"
          # Only the command goes on PATH, so that the tests keep their own Python.
          mkdir -p "$RUNNER_TEMP/traingate/bin"
          ln -sf ../venv/bin/traingate "$RUNNER_TEMP/traingate/bin/traingate"
          echo "$RUNNER_TEMP/traingate/bin" >> "$GITHUB_PATH"
      - name: Run the tests
        run: exec traingate run --event --out "$RUNNER_TEMP/traingate/runs/test-rocm/$GITHUB_RUN_ATTEMPT"
      - name: Cancel what still runs
        if: cancelled() || failure()
        run: |
          if [ -d "$RUNNER_TEMP/traingate/runs/test-rocm/$GITHUB_RUN_ATTEMPT" ]; then
            exec traingate cancel "$RUNNER_TEMP/traingate/runs/test-rocm/$GITHUB_RUN_ATTEMPT"
          fi
      - name: Keep the reports and logs
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: benchmark-suite-run-test-rocm-${{ github.run_attempt }}
          path: ${{ runner.temp }}/traingate/runs
          include-hidden-files: true
  verdict:
    needs:
      - plan
      - test-cuda
      - test-rocm
    if: always() && (needs.plan.result != 'success' || needs.plan.outputs.legs != '')
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - id: traingate-python
        uses: actions/setup-python@v6
        with:
          python-version: '3.12'
          update-environment: false
      - name: Install traingate
        env:
          PYTHON: ${{ steps.traingate-python.outputs.python-path }}
          SOURCE: ${{ vars.TRAINGATE_INSTALL }}
        run: |
          : "${SOURCE:?Set the repository variable TRAINGATE_INSTALL to a pip requirement for traingate.}"
          "$PYTHON" -m venv "$RUNNER_TEMP/traingate/venv"
          "$RUNNER_TEMP/traingate/venv/bin/pip" install --quiet -- "$SOURCE"
          # Only the command goes on PATH, so that the tests keep their own Python.
          mkdir -p "$RUNNER_TEMP/traingate/bin"
          ln -sf ../venv/bin/traingate "$RUNNER_TEMP/traingate/bin/traingate"
          echo "$RUNNER_TEMP/traingate/bin" >> "$GITHUB_PATH"
      - if: needs.plan.result == 'success'
        uses: actions/download-artifact@v7
        with:
          pattern: benchmark-suite-run-*
          merge-multiple: true
          path: ${{ runner.temp }}/traingate/runs
      - name: Merge the legs
        if: always() && needs.plan.result == 'success'
        env:
          LEGS: ${{ needs.plan.outputs.legs }}
        run: |
          read -ra legs <<< "$LEGS"
          mkdir -p "$RUNNER_TEMP/traingate/legs"
          cd "$RUNNER_TEMP/traingate/legs"
          for leg in "${legs[@]}"; do
            # After "Re-run failed jobs", a leg that passed has only an earlier attempt.
            for ((attempt = GITHUB_RUN_ATTEMPT; attempt > 0; attempt--)); do
              if [ -d "../runs/$leg/$attempt" ]; then mv "../runs/$leg/$attempt" "$leg"; break; fi
            done
          done
          # A leg that left nothing is an error in the report.
          exec traingate report "${legs[@]/#/./}" --out ../report
      - name: Keep the reports and logs
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: benchmark-suite-report-${{ github.run_attempt }}
          path: ${{ runner.temp }}/traingate/report
          include-hidden-files: true
      - name: Check that every job ended well
        if: always()
        env:
          RESULTS: ${{ join(needs.*.result, ' ') }}
        run: |
          case "$RESULTS" in
            *failure* | *cancelled*) echo "::error::A job failed or was cancelled." && exit 1 ;;
          esac
