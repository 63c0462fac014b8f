"""A benchmark's statistics, as milabench takes them."""

import math
from collections.abc import Sequence
from statistics import fmean, median

import numpy as np

from traingate.judge.checks.copies import trimmed
from traingate.model.evidence import Floats
from traingate.model.score import Throughput


def statistics(rates: Floats) -> Throughput:
    """Of the finite rates, less the lowest and the highest where there are five or more."""
    samples = trimmed(rates)
    if not len(samples):
        return Throughput()
    with np.errstate(all="ignore"):
        return Throughput(float(samples.mean()), float(np.median(samples)), float(samples.std()))


def pooled(parts: Sequence[Throughput]) -> Throughput:
    """Of several processes together, each counting alike. The spread includes that between them."""
    known = [(part.mean, part.median or 0.0, part.std or 0.0) for part in parts if part.mean is not None]
    if not known:
        return Throughput()
    means, medians, _ = zip(*known, strict=True)
    mean = fmean(means)
    spread = math.hypot(*(math.hypot(std, own - mean) for own, _, std in known)) / math.sqrt(len(known))
    return Throughput(mean, median(medians), spread)


def geometric_mean(weighted: Sequence[tuple[float, float]]) -> float | None:
    """Of (score, weight) pairs. A score of 0 makes it 0: a benchmark can't raise the total by failing."""
    counted = [(score, weight) for score, weight in weighted if weight > 0]
    if not counted:
        return None
    if any(score <= 0 for score, _ in counted):
        return 0.0
    top = max(score for score, _ in counted)  # scaled by it, so that one score comes back exactly
    logs = [math.log(score) - math.log(top) for score, _ in counted]
    return top * math.exp(fmean(logs, [weight for _, weight in counted]))
