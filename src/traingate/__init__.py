"""Continuous integration for machine-learning training."""
