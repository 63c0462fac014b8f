name: neuron-training

on:
  push: &changes
    branches: [main]
    paths: ["**.py", pytest.ini, "requirements*.txt", traingate.yaml, .github/workflows/training.yml]
    select: not nightly
  pull_request: *changes
  schedule: [{cron: "0 4 * * 1-5"}]

targets:
  trainium:
    arch: neuron
    ci:
      runs_on: {group: aws-trn1-32xlarge}
      steps:
        - name: Install the training stack
          env: {PIP_EXTRA_INDEX_URL: "${{ vars.NEURON_INDEX }}"}
          run: |
            python3 -m venv "$RUNNER_TEMP/neuron"
            "$RUNNER_TEMP/neuron/bin/pip" install -r requirements-neuron.txt
            echo "$RUNNER_TEMP/neuron/bin" >> "$GITHUB_PATH"

tests:
  _base:
    arch: [neuron, cpu]
    devices: 1
    env: {ARCH: "${{ arch }}", OMP_NUM_THREADS: 1}
    timeout: 30m

  one-rank:
    extends: _base
    pytest: -m 'trainium and not two_ranks' -v
    checks:
      cases: {at_least: 6, max_skipped: 0%}

  two-ranks:
    extends: _base
    devices: 2
    processes: per_device
    pytest: -m 'trainium and two_ranks' -v --exitfirst
    checks:
      cases: {at_least: 4, max_skipped: 0%}        # two on each rank

  overfit:
    extends: _base
    matrix:
      model: [llama, qwen3, granite]
      include: [{model: llama, tier: flagship}]
    tags: ["${{ matrix.tier || 'nightly' }}"]
    run: python overfit.py ${{ matrix.model }}
    stall_timeout: 10m
    checks:
      overfit: {below: 0.5, max_steps: 50, stop_early: true}
      recompiles: 0
