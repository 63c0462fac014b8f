"""Run folders, baselines and history on disk."""
