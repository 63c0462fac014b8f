name: benchmark-suite

on:
  schedule: [{cron: "0 0 * * SUN"}]
  pull_request: {branches: [master]}
  release: {types: [published]}
  workflow_dispatch:

targets:
  cuda:
    arch: cuda
    ci: {runs_on: [self-hosted, cuda]}
  rocm:
    arch: rocm
    ci:
      runs_on: [self-hosted, rocm]
      env: {TRAINGATE_EXCLUDE: unsupported-rocm}
  cpu: {arch: cpu, devices: 2}      # a rehearsal, on two virtual devices

environments:
  numpy:
    requirements: requirements/numpy.in
    constraints: &vendors {cuda: constraints/cuda.txt, rocm: constraints/rocm.txt, xpu: constraints/xpu.txt}
  autograd:
    requirements: requirements/autograd.in
    constraints: *vendors

tests:
  pins:
    run: '"$TRAINGATE_PYTHON" -m traingate pin --check'
    weight: 0
    checks: {exit_code: 0}

  _benchmark:
    prepare: {run: python prepare.py "$TRAINGATE_DATA", inputs: [prepare.py]}
    copies: per_device
    stop_after: 30
    env: {OMP_NUM_THREADS: 1}
    timeout: 10m
    checks:                         # the exit code, NaN, divergence and a rate from every copy are always checked
      steps: 150                    # 30 observations, one every 5 steps
      loss: {falls_by: 10%}
      throughput: {median_above: 0}
      device_load: {median_above: 50%}

  mlp:
    extends: _benchmark
    environment: numpy
    run: python numpy_models.py mlp

  recommender:
    extends: _benchmark
    environment: numpy
    tags: [unsupported-rocm]
    run: python numpy_models.py recommender

  rnn:
    extends: _benchmark
    environment: autograd
    run: python autograd_models.py rnn

  attention:
    extends: _benchmark
    environment: autograd
    copies: 1
    devices: 1
    weight: 2
    run: python autograd_models.py attention
