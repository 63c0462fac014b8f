"""Comparing a run with other runs: `baseline`, `same_loss_as`, and the pairs of `--against`."""

from traingate.judge.regression.checks import regression_checks

__all__ = ["regression_checks"]
