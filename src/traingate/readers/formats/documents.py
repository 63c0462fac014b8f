"""Whole JSON documents: `trainer_state.json`, Megatron's golden values, and the shapes that people dump curves in."""

import json
import re

from traingate.readers.formats.base import Points, WholeFile, as_number
from traingate.readers.formats.records import Json, load_json, refuse_deep_json
from traingate.readers.stream import UnreadableError
from traingate.readers.tracks import Source
from traingate.readers.vocabulary import STEP, is_evaluation, meaning_of

_MOST_KEYS = 500  # more than this is no record of metrics: a tokenizer's vocabulary has the word `loss` too
_DEEPEST_SEARCH = 3
_MAY_HOLD_METRICS = re.compile(rb"(?i)loss|step|iter|throughput|per.sec|norm")
_SETTINGS = frozenset({"config", "args", "hparams", "params", "vocab", "stateful_callbacks"})


class DocumentParser(WholeFile):
    names_a_loss = False

    def parse(self, data: bytes) -> Source:
        self.names_a_loss = b'loss"' in data
        points = Points(self.request.keys)
        try:
            if self.request.keys or _MAY_HOLD_METRICS.search(data):
                _read(load_json(data), "", points)
            else:
                refuse_deep_json(data)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise UnreadableError(f"is JSON that is damaged or cut off at {where} ({error.msg})") from None
        return Source(self.request.name, points.tracks())


def _read(document: object, path: str, points: Points) -> None:
    if isinstance(document, list):
        for record in document:
            if isinstance(record, dict) and len(record) <= _MOST_KEYS:
                points.add_record({path + key: value for key, value in record.items()})
    elif isinstance(document, dict):
        if isinstance(document.get("log_history"), list):
            _read(document["log_history"], "", points)
        elif any(_is_golden(value) for value in document.values()):
            _read_golden({name: value for name, value in document.items() if _is_golden(value)}, points)
        elif 2 * sum(_is_step(key) for key in document) > len(document):
            _read_by_step(document, path, points)
        elif len(document) <= _MOST_KEYS:
            _read_named(document, path, points)


def _is_step(key: str) -> bool:
    return key.isascii() and key.isdigit()


def _read_by_step(document: Json, path: str, points: Points) -> None:
    for step, value in sorted(((float(key), value) for key, value in document.items() if _is_step(key)), key=_first):
        points.add_record(value if isinstance(value, dict) else {path.rstrip("/"): value}, step)


def _first(pair: tuple[float, object]) -> float:
    return pair[0]


def _read_named(document: Json, path: str, points: Points) -> None:
    """Single values, columns as Keras's history has them, and whatever is nested beside them."""
    points.add_record({path + key: value for key, value in document.items() if not isinstance(value, dict)})
    columns = {key: value for key, value in document.items() if isinstance(value, list) and value}
    steps = next((value for key, value in columns.items() if (m := meaning_of(key)) and m.metric == STEP), [])
    for key, value in document.items():
        if key in columns and not isinstance(value[0], dict):
            _read_column(path + key, value, steps, points)
        elif isinstance(value, dict | list) and key not in _SETTINGS and path.count("/") < _DEEPEST_SEARCH:
            _read(value, f"{path}{key}/" if isinstance(value, dict) or is_evaluation(key) else path, points)


def _read_column(name: str, column: list[object], steps: list[object], points: Points) -> None:
    if not points.targets(name, ()):
        return
    for index, item in enumerate(column):
        step = steps[index] if len(steps) == len(column) else None
        if isinstance(item, list) and len(item) == 2:
            step, item = item
        if (value := as_number(item)) is not None:
            points.add(name, value, as_number(step))


def _is_golden(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("values"), dict | list)


def _read_golden(metrics: dict[str, Json], points: Points) -> None:
    """Megatron writes the text "nan" where nothing was recorded. A loss is NaN only if its step has other values."""
    columns = {name: _golden_points(metric) for name, metric in metrics.items()}
    recorded = {step for column in columns.values() for step, value in column if value != "nan"}
    for name, column in columns.items():
        meaning = meaning_of(name)
        may_be_nan = meaning is not None and meaning.metric in {"loss", "grad_norm"}
        for step, item in column:
            is_padding = item == "nan" and not (may_be_nan and (step in recorded or len(columns) == 1))
            if not is_padding and (value := as_number(item)) is not None:
                points.add(name, value, step)


def _golden_points(metric: Json) -> list[tuple[float | None, object]]:
    values = metric["values"]
    if isinstance(values, dict):
        return [(as_number(step), value) for step, value in values.items()]
    start, interval = as_number(metric.get("start_step")), as_number(metric.get("step_interval"))
    return [
        (None if start is None or not interval else start + at * interval, value) for at, value in enumerate(values)
    ]
