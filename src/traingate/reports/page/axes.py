"""From values to places in a plot, and the round numbers that label them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

SIZE = 1000  # a plot is SIZE by SIZE, and the browser stretches it
_LARGEST = 1e300  # values are held within this, so that differences stay finite
_SUFFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


@dataclass(frozen=True)
class Axis:
    low: float  # on a logarithmic axis, both ends are exponents
    high: float
    logarithmic: bool = False

    @classmethod
    def around(cls, values: Sequence[float], log_from: float = math.inf) -> Self:
        """An axis with a margin around the finite values; logarithmic if the highest is `log_from` times the lowest."""
        finite = [value for value in values if math.isfinite(value)] or [0.0, 1.0]
        low, high = _held(min(finite)), _held(max(finite))
        if low > 0 and high > low * log_from:
            low, high = math.log10(low), math.log10(high)
            return cls(low - (high - low) * 0.06, high + (high - low) * 0.06, logarithmic=True)
        # A series that barely moves is drawn as flat, not as a mountain range of rounding errors.
        margin = max((high - low) * 0.06, abs(high) * 0.002) if high > low else abs(high) * 0.1
        margin = margin if margin > 1 / _LARGEST else 1.0
        return cls(max(low - margin, 0.0) if low >= 0 else low - margin, high + margin)

    def place(self, value: float) -> int:
        """From 0 to SIZE. What lies outside is put on the edge."""
        if self.logarithmic:
            value = math.log10(value) if value > 0 else self.low
        if value <= self.low:
            return 0
        return SIZE if value >= self.high else round((value - self.low) / (self.high - self.low) * SIZE)

    def ticks(self, *, whole: bool = False) -> list[tuple[int, str]]:
        """A few round values, each as its place and its label."""
        if self.logarithmic:
            return [(self.place(value), _label(value, value)) for value in self._powers()]
        step = _round_step((self.high - self.low) / (6 if whole else 5))
        step = max(step, 1) if whole else step
        values = [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [(self.place(value), _label(value, step)) for value in values]

    def _powers(self) -> list[float]:
        exponents = range(max(math.ceil(self.low), -300), min(math.floor(self.high), 300) + 1)
        if len(exponents) > 2:
            return [10.0**exponent for exponent in exponents[:: math.ceil(len(exponents) / 5)]]
        nearby = range(max(exponents.start - 1, -300), exponents.stop)
        values = (factor * 10.0**exponent for exponent in nearby for factor in (1, 3))
        return [value for value in values if self.low <= math.log10(value) <= self.high]


def _held(value: float) -> float:
    return min(max(value, -_LARGEST), _LARGEST)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next((factor * power for factor in (1, 2, 5) if factor * power >= least), 10 * power)


def _label(value: float, step: float) -> str:
    for size, suffix in _SUFFIXES:
        if size <= abs(value) < size * 1000 and step >= size / 10:
            return f"{value / size:.4g}{suffix}"
    if value and not 1e-3 <= abs(value) < 1e12:
        mantissa, exponent = f"{value:.3e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:.10g}"
