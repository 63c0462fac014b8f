"""A progress bar draws each value many times. These rules find the points among the draws of one rank."""

import numpy as np
from numpy.typing import NDArray

from traingate.model.evidence import NO_STEP, Floats, Integers
from traingate.readers.console.dialects import LIGHTNING_1_BAR
from traingate.readers.tracks import ORDER, Track
from traingate.readers.vocabulary import EPOCH, PLACE, STEP, TOTAL

Mask = NDArray[np.bool_]

_MOST_ACCUMULATED = 16


def without_placeholders(track: Track) -> Track:
    """Lightning 1 draws `loss=nan` from its start until its first optimiser step.

    What it draws is a mean of 20 steps, so a NaN that is real stays for longer than one that isn't.
    """
    place = track.columns.get(PLACE)
    if track.family.dialect != LIGHTNING_1_BAR.name or track.family.label != "loss" or place is None or place[0] > 1:
        return track
    is_nan = np.append(np.isnan(track.values), False)
    count = int(is_nan.argmin())
    if (
        not count
        or place[:count].max() > _MOST_ACCUMULATED
        or (place == track.columns.get(TOTAL, NO_STEP))[:count].any()
    ):
        return track
    return track.take(slice(count, None))


def points_of_bar(track: Track) -> Track:
    """tqdm's draws: the last one at each count, less those that still show an earlier value."""
    track = _without_repeats(track)
    if STEP in track.columns:
        return track.take(_last_of_each(track.columns[STEP]))
    if PLACE not in track.columns:
        return track.take(_changed(track.values))
    place = track.columns[PLACE]
    epochs = 1 + int((np.diff(place) < 0).sum())
    changed = _changed(track.values)
    if epochs > 1 and changed.sum() <= epochs + 1 and len(np.unique(place)) > 3:
        return track.take(changed).without(PLACE)  # logged once an epoch, and shown all through the next
    # Lightning counts and then shows the value; a loop that calls set_postfix shows it and then counts.
    shows_first = place[0] == 0
    track = track.take(_last_of_each(place, track.columns.get(EPOCH)))
    place, stale = track.columns[PLACE], ~_changed(track.values)
    at_edge = place == track.columns.get(TOTAL, NO_STEP) if shows_first else place == 0
    return track.take(~(stale & at_edge))


def _without_repeats(track: Track) -> Track:
    """A bar is drawn again when it closes, which may be after a traceback. That is no sign of life."""
    is_new = _changed(track.values)
    for name in {STEP, PLACE, EPOCH}.intersection(track.columns):
        is_new[1:] |= np.diff(track.columns[name]) != 0
    return track.take(is_new)


def points_of_keras(track: Track, headings: Integers) -> Track:
    """Keras draws a mean over the epoch so far, so only an epoch's last draw is a point.

    `headings` says where each `Epoch N/M` line stands. A second bar under one heading is `evaluate`.
    """
    place, total = track.columns.get(PLACE), track.columns.get(TOTAL)
    is_end = np.ones(len(track), bool) if place is None or total is None else place == total
    if not len(headings):
        return (track.take(is_end) if is_end.any() else track).without(PLACE)
    epoch = np.searchsorted(headings, track.columns[ORDER])
    ends = np.flatnonzero(is_end & (epoch > 0))
    if not len(ends):
        return track.take(epoch > 0)  # the first epoch is still running
    first = ends[np.append(True, np.diff(epoch[ends]) != 0)]
    if total is not None:
        # The end is drawn once before validation and once after it.
        after = np.minimum(first + 1, len(track) - 1)
        first = np.where(is_end[after] & (epoch[after] == epoch[first]) & (total[after] == total[first]), after, first)
    return track.take(first).without(PLACE)


def _changed(values: Floats) -> Mask:
    bits = np.ascontiguousarray(values).view(np.int64)  # so that NaN equals NaN
    return np.append(True, bits[1:] != bits[:-1])


def _last_of_each(count: Integers, epoch: Integers | None = None) -> Mask:
    moves = np.diff(count) != 0
    return np.append(moves if epoch is None else moves | (np.diff(epoch) != 0), True)
