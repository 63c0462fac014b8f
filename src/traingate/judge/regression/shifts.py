"""Where a figure of successive runs moved to another level and stayed there."""

import numpy as np

from traingate.judge.regression.rates import student
from traingate.model.evidence import Floats

FALSE_SHIFTS = 0.01  # how often a steady figure with normal noise shows one


def shifts(values: Floats, smallest: float) -> list[int]:
    """The first index of each new level. Levels whose medians differ by less than `smallest` are one."""
    found = []
    pending = [(0, len(values))]
    while pending:
        start, end = pending.pop()
        if (split := _clearest_split(values[start:end], smallest)) is not None:
            found.append(start + split)
            pending += [(start, start + split), (start + split, end)]
    return sorted(found)


def _clearest_split(values: Floats, smallest: float) -> int | None:
    """Shorter stretches are searched too: a rise that is later undone hides from a single split of the whole."""
    lengths = (
        {max(len(values) >> halvings, 4) for halvings in range(len(values).bit_length())} if len(values) > 3 else ()
    )
    best, clearest = None, 1.0
    for length in sorted(lengths):
        starts = sorted({*range(0, len(values) - length, length // 2), len(values) - length})
        needed = student(FALSE_SHIFTS / (2 * len(lengths) * len(starts) * (length - 1)), length - 2)
        for start in starts:
            stretch = values[start : start + length]
            split, statistic = _best_split(stretch, smallest)
            moved = abs(np.median(stretch[split:]) - np.median(stretch[:split])) >= smallest
            if statistic / needed > clearest and moved and _lasts(values, start + split, smallest):
                best, clearest = start + split, statistic / needed
    return best


def _best_split(values: Floats, smallest: float) -> tuple[int, float]:
    """The split with the largest two-sample t statistic, and that statistic."""
    count = len(values)
    centred = values - values.mean()
    before = np.arange(1, count)
    explained = np.cumsum(centred)[:-1] ** 2 * count / (before * (count - before))
    split = int(np.argmax(explained))
    noise = max(float((centred**2).sum() - explained[split]) / (count - 2), (smallest / 1000) ** 2, 1e-300)
    return split + 1, float(explained[split] / noise) ** 0.5


def _lasts(values: Floats, split: int, smallest: float) -> bool:
    """Whether two runs on each side bear it out. One is enough beside runs that repeat each other exactly."""
    before, after = values[max(split - 2, 0) : split], values[split : split + 2]
    if len(before) < 2 or len(after) < 2:
        others = values[1:4] if len(before) < 2 else values[-4:-1]
        return bool(np.ptp(others) <= smallest / 1000)
    gap = max(after.min() - before.max(), before.min() - after.max())
    return bool(gap > abs(after.mean() - before.mean()) / 4)
