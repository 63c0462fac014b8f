"""The sentences of the regression checks."""

import math
from collections.abc import Sequence

from traingate.judge.regression.bands import Comparison, Departure
from traingate.model.baseline import hardware_name
from traingate.model.evidence import Series
from traingate.model.hardware import Provenance
from traingate.model.verdict import CheckStatus, Finding

_MOST_DIFFERENCES = 6


def percent(share: float) -> str:
    size = abs(share) * 100
    return f"{size:.2g}%" if size < 10 else f"{size:.0f}%" if size < 1e6 else f"{size:.1e}%"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def departed(check: str, comparison: Comparison, departure: Departure, series: Series) -> Finding:
    """The failure of a curve that left its band: at which step, and by how much."""
    aligned = comparison.aligned
    unit = "step" if aligned.numbered else "observation"
    value = f"it is {departure.value:.6g}"
    if departure.span and departure.span[0] < departure.span[1]:
        first, last = aligned.steps[list(departure.span)]
        value = f"over {unit}s {first} to {last} it averages {departure.value:.4g}"
    where = f"{aligned.metric} left the band of {comparison.band.label} at {unit} {aligned.steps[departure.at]}"
    point = int(aligned.points[departure.at])
    message = f"{where}: {value}, {_distance(departure)}"
    step = int(aligned.steps[departure.at])
    return Finding(check, CheckStatus.FAILED, message, aligned.metric, step, series.line(point))


def differences(recorded: Provenance | None, now: Provenance | None) -> list[str]:
    """What differs between two environments, each as `name then -> now`."""
    if recorded is None or now is None:
        return []
    pairs = {
        "hardware": (hardware_name(recorded), hardware_name(now)),
        "driver": (recorded.driver, now.driver),
        "python": (recorded.python, now.python),
    }
    if recorded.packages and now.packages:
        names = sorted(recorded.packages.keys() | now.packages.keys())
        # A new version explains more than a package that came or went.
        names.sort(key=lambda name: name not in recorded.packages or name not in now.packages)
        pairs |= {name: (recorded.packages.get(name, "absent"), now.packages.get(name, "absent")) for name in names}
    changed = [f"{name} {old} -> {new}" for name, (old, new) in pairs.items() if old and new and old != new]
    if len(changed) > _MOST_DIFFERENCES:
        changed[_MOST_DIFFERENCES:] = [f"{len(changed) - _MOST_DIFFERENCES} more"]
    return changed


def since_recording(recorded: Provenance | None, now: Provenance | None) -> str:
    """A clause on the recorded environment; empty where it is unknown."""
    if recorded is None:
        return ""
    when = f"recorded at commit {recorded.commit[:10]}" if recorded.commit else "recorded"
    if now is None:
        return f"it was {when} on {hardware_name(recorded)}"
    if changed := differences(recorded, now):
        return f"changed since it was {when}: {', '.join(changed)}"
    return f"the environment is as it was {when}"


def _distance(departure: Departure) -> str:
    value, centre, limit = departure.value, departure.centre, departure.limit
    if not math.isfinite(value):
        return f"where {centre:.6g} is expected"
    side = "above" if value > centre else "below"
    if centre == 0:
        return f"{side} the expected 0 (the band allows {abs(limit):.3g})"
    digits = 4 if departure.span else 6
    allowed = percent(limit / centre - 1)
    return f"{percent(value / centre - 1)} {side} the expected {centre:.{digits}g} (the band allows {allowed})"
