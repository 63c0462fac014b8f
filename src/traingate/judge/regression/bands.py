"""Whether one curve stays within the band that recorded runs give it."""

from dataclasses import dataclass

import numpy as np

from traingate.judge.regression.aligned import Aligned
from traingate.judge.regression.precision import arithmetic_error
from traingate.judge.regression.rates import prediction_factor, rate_of
from traingate.judge.regression.windows import Windows, half_widths, least_fall, onset
from traingate.model.baseline import LARGEST_VALUE
from traingate.model.curves import Band
from traingate.model.evidence import Floats

TIGHT = 0.001  # the tolerance of a single run, and the narrowest that any band gets


@dataclass(frozen=True)
class Departure:
    """Where a curve first left its band. `at` and `span` count the aligned points."""

    at: int
    value: float
    centre: float
    limit: float  # the edge that it crossed
    span: tuple[int, int] | None = None  # the first and last point, where `value` is a mean


@dataclass(frozen=True)
class Comparison:
    aligned: Aligned
    band: Band
    departure: Departure | None
    predicted: bool = False  # a prediction band on windows, not a bound at every step

    @property
    @np.errstate(over="ignore")
    def width(self) -> float:
        """How far the band typically reaches to each side, as a share of its centre."""
        band = self.band
        return float(np.median((band.high - band.low) / 2 / np.maximum(np.abs(band.centre), 1e-300)))


@np.errstate(over="ignore")
def compare(aligned: Aligned, label: str, within: float | None = None, slack: float = 0.0) -> Comparison:
    """Use the tolerance `within`, else the one that the recorded runs call for, widened by the share `slack`."""
    if within is not None:
        return _at_every_step(aligned, label, _allowance(aligned, within))
    allowance = _allowance(aligned, TIGHT + slack)
    if not agree_closely(aligned):
        return _by_windows(aligned, label, allowance)
    return _at_every_step(aligned, label, allowance + _spread(aligned))


def agree_closely(aligned: Aligned) -> bool:
    """Whether each recorded run would itself pass as the same run as their mean."""
    return bool((np.abs(aligned.runs - aligned.centre) <= _allowance(aligned, TIGHT)).all())


@np.errstate(over="ignore")
def gradient_slack(loss: Aligned) -> float:
    """How far rounding that moved the loss this much can have moved the gradient norm.

    Near a minimum a small change of the weights shows in the gradient in first order, but in the loss only in second.
    """
    drift = np.abs(loss.values - loss.centre) / np.maximum(_allowance(loss, TIGHT) / TIGHT, 1e-300)
    return float(np.sqrt(np.fmin(drift, TIGHT).max()))


def _allowance(aligned: Aligned, share: float) -> Floats:
    centre = aligned.centre
    # The last term keeps a value that lies on the very edge from falling out of it in binary.
    return share * np.abs(centre) + aligned.rounding * (1 + 1e-6) + arithmetic_error(centre)


def _spread(aligned: Aligned) -> Floats:
    """Room for one more run among runs that agree closely, from the step at which they agree least."""
    runs = len(aligned.runs)
    size = _allowance(aligned, TIGHT)
    beyond_rounding = np.maximum(aligned.runs.std(axis=0, ddof=min(1, runs - 1)) - aligned.rounding, 0)
    worst = float((beyond_rounding / np.maximum(size, 1e-300)).max())
    return size * (worst * prediction_factor(rate_of(aligned.metric, runs) / 2, runs) if worst > 1e-9 else 0.0)


def _at_every_step(aligned: Aligned, label: str, width: Floats) -> Comparison:
    centre = aligned.centre
    band = Band(label, aligned.steps, centre, centre - width, centre + width)
    at = _first_outside(aligned.values, band.low, band.high)
    if at is None:
        return Comparison(aligned, band, None)
    return Comparison(aligned, band, _departure(at, aligned.values[at], centre[at], band.low[at], band.high[at]))


def _by_windows(aligned: Aligned, label: str, allowance: Floats) -> Comparison:
    count = len(aligned.runs)
    finite = np.isfinite(aligned.values)
    values = np.clip(np.where(finite, aligned.values, aligned.centre), -LARGEST_VALUE, LARGEST_VALUE)
    windows = Windows.of(np.vstack([aligned.runs, values]), float(allowance.min()))
    recorded, own = windows.means[:-1], windows.means[-1]
    level_width, widths = half_widths(recorded, rate_of(aligned.metric, count))

    # The last entry of each array is the whole run.
    middle = np.append(recorded.mean(axis=0), recorded.mean())
    widths = np.append(widths, level_width) * (1 + 1 / count) ** 0.5
    starts, ends = np.append(windows.edges[:-1], 0), np.append(windows.edges[1:], len(aligned))
    least = np.array([allowance[start:end].mean() for start, end in zip(starts, ends, strict=True)])
    centre, means = windows.unscaled(middle), windows.unscaled(np.append(own, own.mean()))
    low, high = windows.unscaled(middle - widths) - least, windows.unscaled(middle + widths) + least
    if aligned.metric == "loss" and (fall := least_fall(aligned.runs, rate_of("loss", count))):
        high[-2] = min(high[-2], max(means[0] - fall, centre[-2] + fall))  # a run that ends as theirs did is healthy
    middles = aligned.steps[(starts + ends)[:-1] // 2]
    band = Band(label, middles, centre[:-1], low[:-1], high[:-1], means[:-1])

    departure = None
    if (k := _first_outside(means, low, high)) is not None:
        span = (int(starts[k]), int(ends[k]) - 1)
        at = onset(((values - aligned.centre) / _local_noise(aligned, allowance))[: ends[k]])
        departure = _departure(at, means[k], centre[k], low[k], high[k], span)
    elif not finite.all():
        at = int(np.argmin(finite))
        departure = Departure(at, float(aligned.values[at]), float(aligned.centre[at]), float("nan"))
    return Comparison(aligned, band, departure, predicted=True)


def _local_noise(aligned: Aligned, allowance: Floats) -> Floats:
    """The spread between runs around each step, so that a noisy start isn't taken for the start of a shift."""
    spread = aligned.runs.std(axis=0) + allowance + 1e-300
    reach = min(10, len(spread))
    smooth: Floats = np.convolve(np.pad(spread, reach, mode="edge"), np.ones(2 * reach + 1), mode="valid")
    return smooth


def _first_outside(values: Floats, low: Floats, high: Floats) -> int | None:
    outside = ~((values >= low) & (values <= high))  # spelt so that NaN is outside
    return int(np.argmax(outside)) if outside.any() else None


def _departure(
    at: int, value: float, centre: float, low: float, high: float, span: tuple[int, int] | None = None
) -> Departure:
    return Departure(at, float(value), float(centre), float(low if value < centre else high), span)
