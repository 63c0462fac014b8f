# Plant a bug, and see it caught:
#   traingate run --set env.BUG=unshifted-labels
# The others are `nan`, `frozen` and `hang`.
name: example

tests:
  _base:                    # a leading underscore marks a template
    timeout: 5m
    stall_timeout: 15s

  train:
    extends: _base
    # TRAINGATE_PYTHON is the Python that runs traingate, so it has NumPy.
    run: |
      "$TRAINGATE_PYTHON" train.py --steps 300 --save "$TRAINGATE_OUTPUT/model.npz"
    checks:
      steps: 300
      # The text is partly random, so a loss near zero means that the model can see the answers.
      loss: {falls_by: 60%, final_above: 0.05}
      metrics:
        eval_loss: {final_below: 0.5}
      files: [model.npz]

  overfit:
    extends: _base
    run: |
      "$TRAINGATE_PYTHON" train.py --steps 2000 --one-batch
    checks:
      overfit: {below: 0.5, max_steps: 200, stop_early: true}
