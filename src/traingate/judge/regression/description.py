"""What a baseline holds, and what a new recording changed."""

import numpy as np

from traingate.judge.regression.aligned import Recorded, align
from traingate.judge.regression.bands import compare
from traingate.judge.regression.speed import FEWEST_RUNS, Pace, speed_changes
from traingate.judge.regression.words import differences, percent
from traingate.model.baseline import Baseline
from traingate.model.evidence import Series
from traingate.model.units import counted

_TOO_WIDE = 0.5


def describe(new: Baseline, old: Baseline | None) -> list[str]:
    """A line for each figure; where it changed, with its old value before it."""
    now, before = _figures(new), _figures(old) if old else {}
    lines = []
    for name in now | before:
        was, value = before.get(name, "none"), now.get(name, "none")
        lines.append(f"{name}: {value}" if old is None or was == value else f"{name}: {was} -> {value}")
    if old:
        lines += differences(old.environment, new.environment)
    if len(set(new.last_steps)) > 1:
        lines.append(f"curves are compared only up to step {min(new.last_steps)}, where the shortest run ended")
    if new.speed and new.runs < FEWEST_RUNS:
        lines.append(f"speed is not judged: that takes {counted(FEWEST_RUNS, 'run')}")
    return lines


def _figures(baseline: Baseline) -> dict[str, str]:
    figures = {"runs": str(baseline.runs)}
    if baseline.environment and baseline.environment.commit:
        figures["commit"] = baseline.environment.commit[:10] + (" with changes" if baseline.environment.dirty else "")
    figures["last step"] = ", ".join(map(str, sorted(set(baseline.last_steps))))
    for metric, curve in baseline.curves.items():
        recorded = Recorded.stored(curve, baseline.runs)
        figures[f"final {metric}"] = f"{recorded.runs[:, -1].mean():.6g}"
        figures[f"{metric} band"] = _band(metric, recorded, baseline.within)
    for metric, speed in baseline.speed.items():
        figures[metric] = f"{np.exp(np.log(speed.whole).mean()):.4g}"
        if baseline.runs >= FEWEST_RUNS:
            usual = Pace(speed.whole[0], speed.late[0], 0, speed.drift, speed.jitter)
            figures[f"smallest detectable slowdown in {metric}"] = percent(speed_changes(metric, speed, usual)[0].limit)
    if baseline.peak_memory_mib:
        figures["peak memory"] = f"{np.mean(baseline.peak_memory_mib):.0f} MiB"
    return figures


def _band(metric: str, recorded: Recorded, within: float | None) -> str:
    aligned = align(recorded, Series.of(metric, recorded.runs[0], recorded.steps))
    assert aligned is not None
    comparison = compare(aligned, "", within)
    width = percent(comparison.width)
    if not comparison.predicted:
        return f"{width} at every step"
    advice = "; record more runs, or fix the seed, to narrow it" if comparison.width > _TOO_WIDE else ""
    return f"about {width} on means over windows{advice}"
