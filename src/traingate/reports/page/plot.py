"""One plot's geometry, as SVG paths. The page draws without JavaScript, which only adds the values on hover."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from traingate.reports.page.axes import SIZE, Axis

Values = Sequence[float]


@dataclass(frozen=True)
class Expected:
    """A band, at the plot's own points."""

    label: str
    centre: Values
    low: Values
    high: Values
    means: Values | None = None  # this run's, where the band judges means and not single points


@dataclass(frozen=True)
class Plot:
    title: str
    x_name: str
    xs: Values
    ys: Values
    x: Axis
    y: Axis
    unit: str = ""
    figure: str = ""  # the one number that stands beside the title
    expected: Expected | None = None
    warmup_until: float | None = None
    wrong_at: float | None = None
    restarts: frozenset[float] = frozenset()  # where the steps start again, and so does the line
    statuses: Sequence[str] = ()  # for a trend: each point's status, and its name on hover
    names: Sequence[str] = ()

    @property
    def line(self) -> str:
        return self._path(self.ys)

    @property
    def reference(self) -> str:
        return self._path(self.expected.centre) if self.expected else ""

    @property
    def means(self) -> str:
        return self._path(self.expected.means) if self.expected and self.expected.means else ""

    @property
    def band(self) -> str:
        if self.expected is None:
            return ""
        edges = zip(self.xs, self.expected.low, self.expected.high, strict=True)
        known = [(x, low, high) for x, low, high in edges if not (math.isnan(low) or math.isnan(high))]
        outline = [(x, high) for x, _, high in known] + [(x, low) for x, low, _ in reversed(known)]
        return "M" + " ".join(self._point(*corner) for corner in outline) + "Z" if known else ""

    @property
    def not_finite(self) -> str:
        """A stroke along the top wherever the value is NaN or infinite, since it has no place on the axis."""
        places = {self.x.place(x) for x, y in zip(self.xs, self.ys, strict=True) if not math.isfinite(y)}
        return "".join(f"M{place} 0h0" for place in sorted(places))

    @property
    def dots(self) -> dict[str, str]:
        paths: dict[str, str] = {}
        for x, y, status in zip(self.xs, self.ys, self.statuses, strict=False):
            if math.isfinite(y):
                paths[status] = paths.get(status, "") + f"M{self._point(x, y)}h0"
        return paths

    @property
    def hover(self) -> dict[str, str]:
        """The attributes from which the page's script reads the values."""
        data = {
            "data-axes": _numbers((self.x.low, self.x.high, self.y.low, self.y.high, self.y.logarithmic), ".12g"),
            "data-x": _numbers(self.xs, ".15g"),
            "data-y": _numbers(self.ys, ".5g"),
        }
        if self.expected:
            data |= {"data-low": _numbers(self.expected.low, ".5g"), "data-high": _numbers(self.expected.high, ".5g")}
        return data

    def _point(self, x: float, y: float) -> str:
        return f"{self.x.place(x)} {SIZE - self.y.place(y)}"

    def _path(self, ys: Values) -> str:
        """A line with a gap wherever a value isn't finite. `h0` makes a lone point a dot."""
        parts, joined = [], False
        for x, y in zip(self.xs, ys, strict=True):
            finite = math.isfinite(y)
            if finite:
                point = self._point(x, y)
                parts.append(f" {point}" if joined and x not in self.restarts else f"M{point}h0L{point}")
            joined = finite
        return "".join(parts)


def _numbers(values: Iterable[float], spelling: str) -> str:
    return " ".join(format(value, spelling) for value in values)
