# On a CPU:        traingate run --arch cpu
# On the cluster:  traingate run --target cluster
name: jax-encoder

on:
  workflow_dispatch:

targets:
  cluster:
    backend: slurm
    arch: cuda
    host: ${{ env.SLURM_LOGIN }} # USER@HOST
    image: ghcr.io/nvidia/jax:jax
    registry: {username: ci, password_secret: REGISTRY_TOKEN}
    ci:
      permissions: {packages: read}
      env:
        REGISTRY_TOKEN: ${{ secrets.GITHUB_TOKEN }}
        SSH_PRIVATE_KEY: ${{ secrets.SLURM_SSH_KEY }}
        SSH_KNOWN_HOSTS: ${{ vars.SLURM_HOST_KEY }}

tests:
  _encoder:
    devices: 8
    timeout: "00:10:00"
    # The preamble: once on each node, in the test's container.
    setup: |
      if [ ${{ arch }} = cuda ]; then nvidia-smi; fi
      python -m pytest --version || python -m pip install pytest

  single:
    extends: _encoder
    devices: 1
    run: python train.py --layout single
    checks:
      steps: 40
      loss: {falls_by: 20%}
      recompiles: 0

  parallel:
    extends: single
    matrix: {layout: [data, model]}
    devices: 8
    run: python train.py --layout ${{ matrix.layout }}
    checks:
      same_loss_as: single
      log: {contains: [Trained on 8 devices]}

  sharding:
    extends: _encoder
    pytest: test_sharding.py
    checks:
      cases: {at_least: 6}
