# `traingate run` runs these tests; `traingate list` shows them.
name: training

tests:
  train:
    run: python train.py    # your training command; it only has to print its loss
    timeout: 10m
    # stall_timeout: 2m     # fail when no new loss appears for this long
    # A NaN, a loss that blows up, a crash and a job that shows no training fail with no checks at all.
    # checks:
    #   steps: 100
    #   loss: {falls_by: 20%}
    #   baseline: true      # after `traingate baseline record`
