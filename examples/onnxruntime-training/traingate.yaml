name: onnxruntime-training

on:
  workflow_dispatch:
  schedule: [{cron: "0 7 * * *"}]
  pull_request:
    branches: [main]
    types: [opened, reopened, synchronize, labeled, unlabeled]
    labels: [training, onnxruntime-training]

targets:
  gpu:
    backend: container
    arch: cuda
    image: onnxruntime-training:ci
    ci:
      runs_on: {group: aws-g6-4xlarge-plus}
      steps:
        - name: Build the image
          env: {TORCH_INDEX: "${{ vars.TORCH_INDEX }}"}
          run: docker build --build-arg TORCH_INDEX --tag onnxruntime-training:ci - < Dockerfile

tests:
  _base:
    arch: [cuda, cpu]
    devices: 1
    env: {DEVICE: "${{ arch }}", RUN_SLOW: 1, OMP_NUM_THREADS: 1}
    timeout: 20m

  trainer:
    extends: _base
    pytest: tests/test_trainer.py --durations=0 -v
    checks:
      cases: {at_least: 4, max_skipped: 0%}

  examples:
    extends: _base
    pytest: tests/test_examples.py --durations=0 -v
    checks:
      cases: {at_least: 2, max_skipped: 0%}
      loss: {falls_by: 50%}

  parity:
    extends: _base
    matrix: {runtime: [pytorch, onnxruntime]}
    run: python train.py text --runtime ${{ matrix.runtime }} --steps 60
    checks:
      steps: 60
      loss: {falls_by: 50%}
      same_loss_as: parity/runtime=pytorch
