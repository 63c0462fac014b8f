"""Pinned environments, and the jobs that install them and prepare data."""
