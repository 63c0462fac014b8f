"""Curves as bytes: MessagePack, with each column a little-endian array."""

from pathlib import Path

import msgspec
import numpy as np

from traingate.model.curves import Band, Curves
from traingate.model.errors import UsageError
from traingate.model.evidence import Floats, Integers, Series

CURVES_VERSION = 1


class _Series(msgspec.Struct):
    source: str
    steps: memoryview
    values: memoryview


class _Band(msgspec.Struct):
    label: str
    steps: memoryview
    centre: memoryview
    low: memoryview
    high: memoryview
    means: memoryview | None = None


class _Curves(msgspec.Struct):
    version: int
    series: dict[str, _Series]
    bands: dict[str, _Band]


def write_curves(curves: Curves) -> bytes:
    series = {name: _Series(s.source, _packed(s.steps, "<i8"), _packed(s.values)) for name, s in curves.series.items()}
    bands = {name: _stored_band(band) for name, band in curves.bands.items()}
    return msgspec.msgpack.encode(_Curves(CURVES_VERSION, series, bands))


def read_curves(path: Path) -> Curves:
    try:
        stored = msgspec.msgpack.decode(path.read_bytes(), type=_Curves)
        if stored.version > CURVES_VERSION:
            raise UsageError(f"{path} was written by a newer traingate. Upgrade this one.")
        series = {
            name: Series.of(name, _floats(s.values), _steps(s.steps), s.source) for name, s in stored.series.items()
        }
        bands = {name: _band(band) for name, band in stored.bands.items()}
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it, or run the test again.") from error
    return Curves(series, bands)


def _stored_band(band: Band) -> _Band:
    means = None if band.means is None else _packed(band.means)
    steps = _packed(band.steps, "<i8")
    return _Band(band.label, steps, _packed(band.centre), _packed(band.low), _packed(band.high), means)


def _band(band: _Band) -> Band:
    means = None if band.means is None else _floats(band.means)
    return Band(band.label, _steps(band.steps), _floats(band.centre), _floats(band.low), _floats(band.high), means)


def _packed(column: Floats | Integers, layout: str = "<f8") -> memoryview:
    return np.ascontiguousarray(column, dtype=layout).view(np.uint8).data


def _floats(data: memoryview) -> Floats:
    return np.frombuffer(data, dtype="<f8").astype(np.float64)


def _steps(data: memoryview) -> Integers:
    return np.frombuffer(data, dtype="<i8").astype(np.int64)
