"""Bytes to evidence, incrementally. Knows nothing of thresholds."""

from traingate.readers.excerpts import excerpt
from traingate.readers.reader import Reader, read_path

__all__ = ["Reader", "excerpt", "read_path"]
