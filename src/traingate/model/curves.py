"""The points behind a result: what is stored for plots, comparisons and baselines."""

from dataclasses import dataclass, field

from traingate.model.evidence import Floats, Integers, Series


@dataclass(frozen=True, eq=False)
class Band:
    """Where a metric was expected to lie. Where the run printed no steps, `steps` counts observations from 1."""

    label: str  # such as "baseline of 5 runs", or the other commit
    steps: Integers
    centre: Floats
    low: Floats
    high: Floats
    # Where the band holds means over windows and not single points: this run's means, at `steps`.
    means: Floats | None = None


@dataclass(frozen=True, eq=False)
class Curves:
    series: dict[str, Series] = field(default_factory=dict)
    bands: dict[str, Band] = field(default_factory=dict)  # by metric
