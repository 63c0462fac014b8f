"""Short ways to read a log and to say what it should give."""

import numpy as np
import pytest

from traingate.model.evidence import Wanted
from traingate.readers import Reader


def read(*chunks, folder=None, **wanted):
    reader = Reader(Wanted(**wanted))
    for chunk in chunks:
        reader.feed(chunk.encode() if isinstance(chunk, str) else chunk)
    reader.finish(folder)
    return reader.evidence()


def points(evidence, metric="loss"):
    series = evidence.metric(metric)
    return [value if step is None else (step, value) for step, value in map(series.point, range(len(series)))]


def same(expected):
    return [pytest.approx(point, nan_ok=True) for point in expected]


def has_spoilt_loss(evidence):
    return any(curve.name == "loss" and not np.isfinite(curve.values).all() for curve in evidence.curves)
