"""How far rounding can move a value: in print, and in the arithmetic behind it."""

import numpy as np

from traingate.model.evidence import Floats

_ALL_DIGITS = 9  # a float32 printed in full; rounding beyond that is far below any tolerance
_SAMPLE = 2000
# Short numbers may be exact rather than rounded, so no log is taken to have fewer significant digits than this.
# A learning rate is worked out the same way in every run, and is often round.
_FEWEST_DIGITS = {"lr": 4}
_FEWEST_DIGITS_OTHERWISE = 2
# Rounding error is a share of the numbers that went into a value, not of the value, which may be close to zero.
_ARITHMETIC_ERROR = 100 * float(np.finfo(np.float32).eps)


def print_error(metric: str, values: Floats) -> Floats:
    """Half a unit in the last printed place of each value, whether decimals or significant digits were fixed."""
    distinct = np.unique(np.abs(values[np.isfinite(values) & (np.abs(values) > 1e-300)]))
    if len(distinct) < 3:  # a constant shows nothing of its format
        return np.zeros_like(values)
    sample = distinct[:: len(distinct) // _SAMPLE + 1]
    exponents = _exponents(sample)
    digits = _significant_digits(sample / 10.0**exponents)
    most = max(int(digits.max()), _FEWEST_DIGITS.get(metric, _FEWEST_DIGITS_OTHERWISE))
    finest_place = min(float((exponents - digits + 1).min()), float(exponents.max()) - most + 1)
    places: Floats = np.maximum(_exponents(np.nan_to_num(np.abs(values), posinf=0)) - most + 1, finest_place)
    return 10.0**places / 2


def arithmetic_error(values: Floats) -> float:
    """What another order of float32 operations can add to a curve of this size."""
    # The start counts, since a loss that falls to nothing still comes from logits of that size.
    magnitudes = np.abs(values)
    return _ARITHMETIC_ERROR * float(max(np.median(magnitudes), np.median(magnitudes[:3])))


def _exponents(magnitudes: Floats) -> Floats:
    exponents: Floats = np.floor(np.log10(np.maximum(magnitudes, 1e-300)) + 1e-12)
    return exponents


def _significant_digits(mantissas: Floats) -> Floats:
    digits = np.full(len(mantissas), float(_ALL_DIGITS))
    for count in range(_ALL_DIGITS - 1, 0, -1):
        digits[np.abs(np.round(mantissas, count - 1) - mantissas) < 1e-12] = count
    return digits
