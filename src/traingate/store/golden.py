"""Other projects' reference files, read as a baseline of one run: Megatron's and JAX-Toolbox's."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from traingate.model.baseline import BASELINE_VERSION, Baseline, RecordedCurve

# Their timings are left out: one run can't say how much a step time varies.
_METRICS = {"lm loss": "loss", "grad-norm": "grad_norm", "grad norm": "grad_norm", "learning-rate": "lr"}


def golden_baseline(document: Mapping[str, Any]) -> Baseline | None:
    """None for a document of another kind. One of these kinds that is damaged raises ValueError or TypeError."""
    found = _jax_toolbox(document) or _megatron_by_metric(document) or _megatron_by_step(document)
    curves = {name: curve for name, curve in found.items() if curve.values}
    if "loss" not in curves:
        return None
    return Baseline(version=BASELINE_VERSION, runs=1, last_steps=(max(curves["loss"].values),), curves=curves)


def _jax_toolbox(document: Mapping[str, Any]) -> dict[str, RecordedCurve]:
    return {"loss": _listed(document["loss_values"], document)} if "loss_values" in document else {}


def _megatron_by_metric(document: Mapping[str, Any]) -> dict[str, RecordedCurve]:
    curves = {}
    for key, entry in document.items():
        name = _METRICS.get(key.rstrip(": "))
        if name and isinstance(entry, dict):
            values = entry.get("values")
            curves[name] = _curve(values.items()) if isinstance(values, dict) else _listed(values, entry)
    return curves


def _megatron_by_step(document: Mapping[str, Any]) -> dict[str, RecordedCurve]:
    rows = {step: row for step, row in document.items() if step.isdecimal() and isinstance(row, dict)}
    return {
        name: _curve((step, row[key]) for step, row in rows.items() if key in row)
        for key, name in _METRICS.items()
        if any(key in row for row in rows.values())
    }


def _listed(values: Any, layout: Mapping[str, Any]) -> RecordedCurve:
    if not isinstance(values, list):
        raise TypeError("its values are not a list")
    if "start_step" not in layout:
        return _curve(enumerate(values, 1), numbered=False)
    start, interval = int(layout["start_step"]), int(layout.get("step_interval", 1))
    if interval < 1:
        raise ValueError(f"its step_interval is {interval}")
    return _curve((start + index * interval, value) for index, value in enumerate(values))


def _curve(points: Iterable[tuple[Any, Any]], numbered: bool = True) -> RecordedCurve:
    # Megatron writes "nan" for a step at which nothing was recorded.
    finite = ((int(step), float(value)) for step, value in points if math.isfinite(float(value)))
    return RecordedCurve(numbered=numbered, values={step: (value,) for step, value in finite})
