"""From one family's rows to its curves (one for each rank and restart) and to the one series that merges them."""

from itertools import pairwise

import numpy as np

from traingate.model.evidence import NO_STEP, Integers
from traingate.readers.redraws import points_of_bar, points_of_keras, without_placeholders
from traingate.readers.tracks import LINE, ORDER, Track, joined
from traingate.readers.vocabulary import EPOCH, PLACE, RANK, STEP

_PASS = "pass"  # a column: how often the counter had restarted
_LOOK_AHEAD = 8  # rows within which a rank that leads shows itself again
_MOST_CURVES = 2000  # of one rank; more restarts than that are judged as one curve


def in_order(tracks: list[Track]) -> Track:
    """The tracks of one family as one, in the order of the log."""
    track = joined(tracks)
    keys = [track.columns[name] for name in (STEP, LINE, ORDER) if name in track.columns]
    return track.take(np.lexsort(keys)) if len(tracks) > 1 and LINE in track.columns else track


def merge(track: Track, headings: Integers) -> tuple[Track | None, list[Track]]:
    """Return the merged series, and the curves. A value that isn't finite is always among the curves."""
    ranks, curves = [], []
    for rows in filter(len, map(without_placeholders, _by_rank(track))):
        points = _points(rows, headings)
        if points.is_finite() and not rows.is_finite():
            curves.append(rows.take(~np.isfinite(rows.values)))
        if len(points):
            restarts = _restarts(points)
            points = _with_steps(points, restarted=bool(restarts))
            edges = [0, *(restarts if len(restarts) < _MOST_CURVES else []), len(points)]
            # A counter of batches restarts with each epoch, while the training goes on.
            goes_on = STEP not in points.columns or EPOCH in points.columns
            curves += [points] if goes_on else [points.take(slice(*edge)) for edge in pairwise(edges)]
            ranks.append((points, restarts))
    if not ranks:
        return None, curves
    if len(ranks) == 1 and not _repeats(ranks[0][0]):
        return ranks[0][0], curves
    return _once_each(ranks), curves


def _by_rank(track: Track) -> list[Track]:
    """The lowest rank first, then hosts in the order in which they first spoke."""
    ranks = track.columns.get(RANK)
    if ranks is None or ranks.min() == ranks.max():
        return [track]
    order = np.argsort(ranks, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(ranks[order])) + 1)
    if track.family.numbered and STEP not in track.columns and len(groups) == len(track):
        return [track.without(RANK).with_column(STEP, ranks)]
    groups.sort(key=lambda rows: (0, ranks[rows[0]]) if ranks[rows[0]] >= 0 else (1, rows[0]))
    return [track.take(rows) for rows in groups]


def _points(rows: Track, headings: Integers) -> Track:
    if rows.family.style == "keras":
        return points_of_keras(rows, headings)
    if rows.family.style == "bar":
        return points_of_bar(rows)
    # A counter that never moves tells no rows apart: each epoch's first batch, `steps: 100`, a writer given no step.
    counter = STEP if STEP in rows.columns else PLACE
    is_idle = counter in rows.columns and len(rows) > 1 and rows.columns[counter].min() == rows.columns[counter].max()
    may_be_ranks = counter == STEP and LINE in rows.columns and not rows.family.counter.endswith("s")
    return rows.without(counter) if is_idle and not may_be_ranks else rows


def _counter(track: Track) -> Integers | None:
    counter = track.columns.get(STEP, track.columns.get(PLACE))
    return None if counter is None or counter.min() == NO_STEP else counter


def _restarts(track: Track) -> list[int]:
    """Where the counter starts again, as opposed to a rank with no prefix that lags behind another."""
    counter = _counter(track)
    if counter is None or not (counter[1:] <= counter[:-1]).any():
        return []
    epoch = track.columns.get(EPOCH)
    if epoch is not None and epoch.min() < epoch.max() and (epoch[1:] >= epoch[:-1]).all():
        new_epoch = epoch[1:] > epoch[:-1]
        return [int(at) + 1 for at in np.flatnonzero(new_epoch & (counter[1:] <= counter[:-1]))]
    falls: list[int] = (np.flatnonzero(counter[1:] < counter[:-1]) + 1).tolist()
    if not falls or len(np.unique(counter)) > 0.6 * len(counter):
        return falls  # most steps come once, so one process printed them
    restarts, first = [], counter[0]
    for at in falls:
        ahead, peak = counter[at : at + _LOOK_AHEAD], counter[at - 1]
        climbs_alone = len(ahead) > 2 and bool((np.diff(ahead[:3]) > 0).all()) and ahead[2] <= peak
        if climbs_alone or (ahead[0] <= first and ahead.max() <= peak):
            restarts.append(at)
            first = ahead[0]
    return restarts


def _with_steps(track: Track, *, restarted: bool) -> Track:
    """A bare counter is the step only if it never restarts and can't be counting samples."""
    place, family = track.columns.get(PLACE), track.family
    if STEP in track.columns or place is None or restarted or family.counter == EPOCH:
        return track
    counts_batches = family.style == "bar" or (family.counter != PLACE and not family.dialect)
    by_ones = len(place) > 1 and np.diff(place).max() == 1
    return track.with_column(STEP, place) if counts_batches or by_ones else track


def _repeats(track: Track) -> bool:
    counter = _counter(track)
    return counter is not None and bool((counter[1:] <= counter[:-1]).any())


def _once_each(ranks: list[tuple[Track, list[int]]]) -> Track:
    """One point a step: that of the first rank, unless another's isn't finite."""
    # All stages of a pipeline but the last print a constant, such as 0 or -1.
    ranks = sorted(ranks, key=lambda rank: len(rank[0]) > 1 and bool((rank[0].values == rank[0].values[0]).all()))
    counted = all(_counter(track) is not None for track, _ in ranks)
    keyed = []
    for track, restarts in ranks:
        passes = np.searchsorted(np.array(restarts if counted else [], np.int64), np.arange(len(track)), side="right")
        counter = _counter(track) if counted else None
        key = np.arange(len(track)) if counter is None else counter
        keyed.append(track.with_column(_PASS, passes).with_column(ORDER, key))
    track = joined(keyed)
    order = np.lexsort((np.isfinite(track.values), track.columns[ORDER], track.columns[_PASS]))
    passes, key = track.columns[_PASS][order], track.columns[ORDER][order]
    merged = track.take(order[np.append(True, (np.diff(key) != 0) | (np.diff(passes) != 0))])
    return merged.without(RANK) if len(ranks) > 1 else merged
