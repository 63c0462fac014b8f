# However a model is split, and wherever its training is broken off, its loss must be that of one unbroken process.
# Needs PyTorch or JAX, and no accelerator:  traingate run -m torch
# To see a silent bug caught:                traingate run -m torch --set env.BUG=same-shard
name: parallelism

tests:
  _torch: {tags: [torch], timeout: 10m, env: {OMP_NUM_THREADS: "1"}}
  torch-single:
    extends: _torch
    run: python train_torch.py
    checks: {steps: 20, loss: {falls_by: 10%}}
  torch-parallel:
    extends: _torch
    matrix: {split: [ddp, fsdp2, tensor]}
    processes: 2
    run: python train_torch.py --split ${{ matrix.split }}
    checks: {steps: 20, same_loss_as: torch-single}
  torch-first-half:
    extends: _torch
    run: python train_torch.py --last-step 10 --save "$TRAINGATE_SCRATCH/torch.pt"
    checks: {steps: 10}
  torch-resumed:
    extends: _torch
    needs: [torch-first-half]
    run: python train_torch.py --resume "$TRAINGATE_SCRATCH/torch.pt"
    # A run that ignored its checkpoint has the right loss at every step: only its first step shows the fault.
    checks: {steps: {first: 11, last: 20}, same_loss_as: torch-single}

  _jax:
    tags: [jax]
    timeout: 10m
    env: {JAX_PLATFORMS: cpu, XLA_FLAGS: --xla_force_host_platform_device_count=8}
  jax-single:
    extends: _jax
    run: python train_jax.py
    checks: {steps: 20, loss: {falls_by: 10%}}
  jax-parallel:
    extends: _jax
    matrix: {mesh: [8x1, 2x4]} # data by model
    run: python train_jax.py --mesh ${{ matrix.mesh }}
    checks: {steps: 20, same_loss_as: jax-single, log: {contains: [on 8 devices]}}
  jax-first-half:
    extends: _jax
    run: python train_jax.py --mesh 8x1 --last-step 10 --save "$TRAINGATE_SCRATCH/jax.npz"
    checks: {steps: 10}
  jax-resumed: # on another mesh than the one that saved it
    extends: _jax
    needs: [jax-first-half]
    run: python train_jax.py --mesh 2x4 --resume "$TRAINGATE_SCRATCH/jax.npz"
    checks: {steps: {first: 11, last: 20}, same_loss_as: jax-single}
