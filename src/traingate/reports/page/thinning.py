"""Fewer points that draw the same picture."""

import numpy as np

from traingate.model.evidence import Floats, Integers


def thin(values: Floats, budget: int) -> Integers:
    """The indices of at most `budget` points, in order.

    Each stretch of the series keeps its lowest and its highest point, and one that isn't finite if it has any.
    The series keeps its two ends.
    """
    if len(values) <= budget:
        return np.arange(len(values))
    finite = np.isfinite(values)
    all_finite = bool(finite.all())
    length = -(-len(values) // max((budget - 2) // (2 if all_finite else 3), 1))
    kept = [
        np.array([0, len(values) - 1]),
        _highest(values if all_finite else np.where(finite, values, -np.inf), length),
        _highest(-values if all_finite else np.where(finite, -values, -np.inf), length),
    ]
    if not all_finite:
        kept.append(_highest((~finite).astype(np.float64), length))
    return np.unique(np.concatenate(kept))


def _highest(values: Floats, length: int) -> Integers:
    """The index of the first highest value in each stretch of that length. The last stretch may be shorter."""
    whole = len(values) // length * length
    found = values[:whole].reshape(-1, length).argmax(axis=1) + np.arange(0, whole, length)
    return found if whole == len(values) else np.append(found, whole + values[whole:].argmax())
