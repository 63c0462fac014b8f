"""From bytes to evidence, incrementally. Knows nothing of thresholds."""
