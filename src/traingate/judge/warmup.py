"""How many observations at the start are spent compiling, tuning kernels and filling caches."""

import numpy as np
from numpy.typing import ArrayLike

from traingate.model.evidence import Evidence, finite_median
from traingate.model.job import Job

_HORIZON = 2000  # no warm-up lasts half this many observations, so later ones needn't be looked at
_SETTLED = 3  # steady points in a row that end the warm-up; a second compilation often follows one quick step
_SPREADS = 4 * 1.4826  # four standard deviations, in median absolute deviations
_LEAST_TOLERANCE = 0.1


def warmup_of(job: Job, evidence: Evidence) -> int:
    if job.warmup is not None:
        return job.warmup
    timing = evidence.series.get("step_time") or evidence.series.get("throughput")
    return find_warmup(timing.values) if timing else 0


def find_warmup(values: ArrayLike) -> int:
    """The number of step times or rates before they settle at their later level; at most half of them."""
    points = np.asarray(values, dtype=np.float64)[:_HORIZON]
    half = len(points) // 2
    level = finite_median(points[half:])
    if level is None:
        return 0
    with np.errstate(all="ignore"):
        distances = np.abs(points - level)
    steady = distances <= max(_SPREADS * (finite_median(distances[half:]) or 0), _LEAST_TOLERANCE * abs(level))
    return next((start for start in range(half) if steady[start : min(start + _SETTLED, half + 1)].all()), half)
