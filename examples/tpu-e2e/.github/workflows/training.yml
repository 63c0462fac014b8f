# Written by `traingate workflow`. Change the suite file and generate it again, rather than edit it.
# To gate merging, make `verdict` a required check.
name: tpu-e2e
on:
  push:
    branches:
      - main
  pull_request:
  schedule:
    - cron: 0 8 * * *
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
      test-tpu: ${{ steps.legs.outputs.test-tpu }}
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
  test-tpu_submit:
    name: tpu (submit)
    needs:
      - plan
    if: needs.plan.outputs.test-tpu == 'true' && (!github.event.pull_request || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - target: tpu
            arch: tpu
    env:
      TRAINGATE_TARGET: ${{ matrix.target }}
      TRAINGATE_ARCH: ${{ matrix.arch }}
      ARTIFACT_BUCKET: ${{ vars.ARTIFACT_BUCKET }}
      TORCH_XLA_IMAGE: ${{ vars.TORCH_XLA_IMAGE }}
    outputs:
      artifact: tpu-e2e-submitted-test-tpu-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: google-github-actions/auth@v3
        with:
          credentials_json: ${{ secrets.GCP_SA_KEY }}
      - uses: google-github-actions/setup-gcloud@v3
        with:
          install_components: gke-gcloud-auth-plugin
      - run: gcloud container clusters get-credentials "$CLUSTER" --location "$LOCATION"
        env:
          CLUSTER: ${{ vars.GKE_CLUSTER }}
          LOCATION: ${{ vars.GKE_LOCATION }}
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
      - name: Set up the cluster's credentials
        run: |
          if [ -z "${KUBECONFIG_DATA+named}" ]; then
            echo "The target's ci.env has no KUBECONFIG_DATA, so the runner's own kubeconfig is used."
            exit 0
          fi
          : "${KUBECONFIG_DATA:?The secret is empty.}"
          umask 077
          printf '%s\n' "$KUBECONFIG_DATA" > "$RUNNER_TEMP/traingate/kubeconfig"
          echo "KUBECONFIG=$RUNNER_TEMP/traingate/kubeconfig" >> "$GITHUB_ENV"
      - name: Submit the tests
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: exec traingate run --event --detach --out "$RUNNER_TEMP/traingate/runs/test-tpu/$GITHUB_RUN_ATTEMPT"
      - name: Keep the reports and logs
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: tpu-e2e-submitted-test-tpu-${{ github.run_attempt }}
          path: ${{ runner.temp }}/traingate/runs/test-tpu/${{ github.run_attempt }}
          include-hidden-files: true
      - name: Cancel what still runs
        if: cancelled() || failure()
        run: |
          if [ -d "$RUNNER_TEMP/traingate/runs/test-tpu/$GITHUB_RUN_ATTEMPT" ]; then
            exec traingate cancel "$RUNNER_TEMP/traingate/runs/test-tpu/$GITHUB_RUN_ATTEMPT"
          fi
  test-tpu:
    name: tpu
    needs:
      - test-tpu_submit
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - target: tpu
            arch: tpu
    env:
      TRAINGATE_TARGET: ${{ matrix.target }}
      TRAINGATE_ARCH: ${{ matrix.arch }}
      ARTIFACT_BUCKET: ${{ vars.ARTIFACT_BUCKET }}
      TORCH_XLA_IMAGE: ${{ vars.TORCH_XLA_IMAGE }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: google-github-actions/auth@v3
        with:
          credentials_json: ${{ secrets.GCP_SA_KEY }}
      - uses: google-github-actions/setup-gcloud@v3
        with:
          install_components: gke-gcloud-auth-plugin
      - run: gcloud container clusters get-credentials "$CLUSTER" --location "$LOCATION"
        env:
          CLUSTER: ${{ vars.GKE_CLUSTER }}
          LOCATION: ${{ vars.GKE_LOCATION }}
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
      - name: Set up the cluster's credentials
        run: |
          if [ -z "${KUBECONFIG_DATA+named}" ]; then
            echo "The target's ci.env has no KUBECONFIG_DATA, so the runner's own kubeconfig is used."
            exit 0
          fi
          : "${KUBECONFIG_DATA:?The secret is empty.}"
          umask 077
          printf '%s\n' "$KUBECONFIG_DATA" > "$RUNNER_TEMP/traingate/kubeconfig"
          echo "KUBECONFIG=$RUNNER_TEMP/traingate/kubeconfig" >> "$GITHUB_ENV"
      - uses: actions/download-artifact@v7
        with:
          name: ${{ needs.test-tpu_submit.outputs.artifact }}
          path: ${{ runner.temp }}/traingate/runs/test-tpu/${{ github.run_attempt }}
      - name: Wait for the tests
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: exec traingate wait "$RUNNER_TEMP/traingate/runs/test-tpu/$GITHUB_RUN_ATTEMPT"
      - name: Cancel what still runs
        if: cancelled() || failure()
        run: |
          if [ -d "$RUNNER_TEMP/traingate/runs/test-tpu/$GITHUB_RUN_ATTEMPT" ]; then
            exec traingate cancel "$RUNNER_TEMP/traingate/runs/test-tpu/$GITHUB_RUN_ATTEMPT"
          fi
      - name: Keep the reports and logs
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: tpu-e2e-run-test-tpu-${{ github.run_attempt }}
          path: ${{ runner.temp }}/traingate/runs
          include-hidden-files: true
  test-tpu_cancel:
    name: tpu (cancel)
    needs:
      - test-tpu_submit
      - test-tpu
    if: always() && needs.test-tpu_submit.result == 'success' && needs.test-tpu.result != 'success'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - target: tpu
            arch: tpu
    env:
      TRAINGATE_TARGET: ${{ matrix.target }}
      TRAINGATE_ARCH: ${{ matrix.arch }}
      ARTIFACT_BUCKET: ${{ vars.ARTIFACT_BUCKET }}
      TORCH_XLA_IMAGE: ${{ vars.TORCH_XLA_IMAGE }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: google-github-actions/auth@v3
        with:
          credentials_json: ${{ secrets.GCP_SA_KEY }}
      - uses: google-github-actions/setup-gcloud@v3
        with:
          install_components: gke-gcloud-auth-plugin
      - run: gcloud container clusters get-credentials "$CLUSTER" --location "$LOCATION"
        env:
          CLUSTER: ${{ vars.GKE_CLUSTER }}
          LOCATION: ${{ vars.GKE_LOCATION }}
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
      - name: Set up the cluster's credentials
        run: |
          if [ -z "${KUBECONFIG_DATA+named}" ]; then
            echo "The target's ci.env has no KUBECONFIG_DATA, so the runner's own kubeconfig is used."
            exit 0
          fi
          : "${KUBECONFIG_DATA:?The secret is empty.}"
          umask 077
          printf '%s\n' "$KUBECONFIG_DATA" > "$RUNNER_TEMP/traingate/kubeconfig"
          echo "KUBECONFIG=$RUNNER_TEMP/traingate/kubeconfig" >> "$GITHUB_ENV"
      - uses: actions/download-artifact@v7
        with:
          name: ${{ needs.test-tpu_submit.outputs.artifact }}
          path: ${{ runner.temp }}/traingate/runs/test-tpu/${{ github.run_attempt }}
      - name: Cancel what still runs
        run: |
          if [ -d "$RUNNER_TEMP/traingate/runs/test-tpu/$GITHUB_RUN_ATTEMPT" ]; then
            exec traingate cancel "$RUNNER_TEMP/traingate/runs/test-tpu/$GITHUB_RUN_ATTEMPT"
          fi
  verdict:
    needs:
      - plan
      - test-tpu_submit
      - test-tpu
      - test-tpu_cancel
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
          pattern: tpu-e2e-run-*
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
          name: tpu-e2e-report-${{ github.run_attempt }}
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
