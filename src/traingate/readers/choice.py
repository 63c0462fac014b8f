"""Chooses each metric's series: among the names in a source, and then among the sources."""

from dataclasses import dataclass, field

import numpy as np

from traingate.model.evidence import LOG, NO_STEP, Floats, Integers, Series
from traingate.readers.console.grammar import HEADING, STEP_HEADING
from traingate.readers.merging import in_order, merge
from traingate.readers.tracks import LINE, ORDER, Family, Source, Track
from traingate.readers.vocabulary import EVALUATION, MEAN, NAN_COUNT, PLACE, RANK, STEP

_LOSSES = frozenset({"loss", "eval_loss"})
_BAR_SCORE = 0.9  # a bar rounds and skips, so any other line that comes twice is better
_SAMPLE = 12


@dataclass(frozen=True, eq=False)
class Offer:
    """A source's series for one metric."""

    series: Series
    family: Family


@dataclass(eq=False)
class Reading:
    offers: dict[str, Offer] = field(default_factory=dict)
    curves: list[Series] = field(default_factory=list)


def reading_of(source: Source, overridden: frozenset[str]) -> Reading:
    """`overridden` are the metrics that the user reads in a way of their own."""
    reading = _read(source.tracks, source, None, overridden)
    by_metric: dict[str, list[Offer]] = {}
    for case, tracks in source.case_tracks:
        of_case = _read(tracks, source, case, overridden)
        reading.curves += of_case.curves
        for metric, offer in of_case.offers.items():
            by_metric.setdefault(metric, []).append(offer)
    for metric, offers in by_metric.items():
        values = np.concatenate([offer.series.values for offer in offers])
        steps = np.concatenate([offer.series.steps for offer in offers])
        case_name = offers[0].series.case if len(offers) == 1 else None
        reading.offers[metric] = Offer(
            Series(metric, values, steps, None, source.name, case=case_name), offers[0].family
        )
    return reading


def _read(tracks: list[Track], source: Source, case: str | None, overridden: frozenset[str]) -> Reading:
    metrics: dict[str, dict[Family, list[Track]]] = {}
    tracks = [_as_lost_losses(track) if track.family.metric == NAN_COUNT else track for track in tracks]
    step_headings = next((track for track in tracks if track.family.metric == STEP_HEADING), None)
    for track in sorted(tracks, key=lambda track: (track.family, sorted(track.columns))):
        metrics.setdefault(track.family.metric, {}).setdefault(track.family, []).append(track)
    marks = [
        track.columns[ORDER] for each in metrics.get(HEADING, {}).values() for track in each if not track.family.own
    ]
    headings = np.sort(np.concatenate(marks)) if marks else np.empty(0, np.int64)
    reading = Reading()
    for metric, families in sorted(metrics.items()):
        candidates = [in_order(each) for each in families.values()]
        chosen = _best_name(candidates, own=metric in overridden)
        for track in candidates:
            if track is not chosen and not _is_spoilt_loss(track, chosen):
                continue
            merged, curves = merge(_under_headings(track, step_headings), headings)
            if track is not chosen:
                curves = [curve.take(~np.isfinite(curve.values)) for curve in curves if not curve.is_finite()]
            elif merged:
                reading.offers[metric] = Offer(_series(merged, source, case), track.family)
            reading.curves += [_series(curve, source, case) for curve in curves]
    return reading


def _as_lost_losses(counts: Track) -> Track:
    return Track(counts.family._replace(metric="loss"), np.where(counts.values > 0, np.nan, 0.0), counts.columns)


def _under_headings(track: Track, headings: Track | None) -> Track:
    """Give steps to values that each stand below a line of their own with a step."""
    if headings is None or LINE not in track.columns or STEP in track.columns or PLACE in track.columns:
        return track
    above = np.searchsorted(headings.columns[LINE], track.columns[LINE]) - 1
    if above[0] < 0 or not np.diff(above).all():
        return track
    return track.with_column(STEP, headings.values[above].astype(np.int64))


def _best_name(candidates: list[Track], *, own: bool) -> Track | None:
    if own:
        return in_order(tracks) if (tracks := [track for track in candidates if track.family.own]) else None
    believed = [track for track in candidates if _is_believed(track)]
    return max(believed, key=_score, default=None)


def _is_believed(track: Track) -> bool:
    family, values = track.family, track.values
    if not family.weight or family.metric == EVALUATION:
        return False
    if family.metric == "loss" and not family.counter and len(values) == 1 and not values[0]:
        return False  # printed source code that starts a sum
    if family.metric == "loss" and not family.counter and family.weight < MEAN and (values == values[0]).all():
        return False  # a setting, such as `z_loss: 0.0001`
    if family.doubtful:
        return len(values) >= (2 if family.metric == "loss" else 3) and bool((values != values[0]).any())
    return not (family.vague and len(values) >= 3 and _only_grows(values))


def _only_grows(values: Floats) -> bool:
    """Whether these are times since the start, or since the epoch's start."""
    sample = values[:200]
    rises = sample[1:] > sample[:-1]
    return bool(rises.mean() >= 0.8 and (sample.max() > 1.9 * sample.min() or sample.min() > 1e9))


def _score(track: Track) -> float:
    if track.family.style == "bar":
        return _BAR_SCORE * min(track.family.weight, 1.0) + len(track) * 1e-12
    return len(track) * track.family.weight


def _is_spoilt_loss(track: Track, chosen: Track | None) -> bool:
    """A loss that wasn't chosen still counts if it isn't finite."""
    if track.family.metric not in _LOSSES or track.is_finite():
        return False
    if chosen and chosen.family.own and LINE in chosen.columns and LINE in track.columns:
        # The user's pattern may be there to avoid these lines; or it reads them, but can't match `nan`.
        return bool(np.isin(track.columns[LINE], chosen.columns[LINE]).any())
    return True


def _series(track: Track, source: Source, case: str | None) -> Series:
    steps = track.columns.get(STEP)
    ranks = track.columns.get(RANK)
    return Series(
        track.family.metric,
        track.values,
        np.broadcast_to(np.int64(NO_STEP), len(track)) if steps is None else steps,
        track.columns.get(LINE) if case is None and source.has_lines else None,
        source.name,
        int(ranks[0]) if ranks is not None and ranks[0] >= 0 else None,
        case,
    )


def best_series(readings: list[Reading]) -> dict[str, Series]:
    """For each metric the most precise source, among those that go on to the end."""
    by_metric: dict[str, list[Offer]] = {}
    for reading in readings:
        for metric, offer in reading.offers.items():
            by_metric.setdefault(metric, []).append(offer)
    return {metric: _most_precise(offers).series for metric, offers in sorted(by_metric.items())}


def _most_precise(offers: list[Offer]) -> Offer:
    if len(offers) == 1:
        return offers[0]
    offers = [offer for offer in offers if offer.family.weight >= MEAN] or offers
    whole = [offer for offer in offers if not any(_stops_short(offer, other) for other in offers)] or offers
    return max(whole, key=lambda offer: (_digits(offer.series), len(offer.series), offer.series.has_steps))


def _stops_short(offer: Offer, other: Offer) -> bool:
    """A checkpoint's state, or a file that wasn't flushed, ends before the run did."""
    mine, theirs = offer.series, other.series
    if mine.has_steps and theirs.has_steps:
        return bool(theirs.steps.max() - mine.steps.max() >= max(2, _last_gap(mine.steps)))
    return len(mine) < len(theirs) and (len(mine) == 1 or (theirs.source == LOG and not other.family.style))


def _last_gap(steps: Integers) -> int:
    return int(steps[-1] - steps[-2]) if len(steps) > 1 else 1


def _digits(series: Series) -> int:
    """How many significant digits its values were written with."""
    sample = series.values[:: max(1, len(series) // _SAMPLE)]
    sample = sample[np.isfinite(sample) & (np.abs(sample) < 1e30)]
    if (sample.astype(np.float32) == sample).all():
        texts = [np.format_float_scientific(value, unique=True) for value in sample.astype(np.float32)]
    else:
        texts = [f"{value:.13e}" for value in sample]  # a change of unit disturbs the last digits
    return max((len(text.partition("e")[0].replace(".", "").strip("-0")) for text in texts), default=0)
