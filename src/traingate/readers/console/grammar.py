"""Groups the fields of a line's shape into rows of metrics."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from traingate.readers.console.dialects import Dialect, dialect_of, dialect_of_bar
from traingate.readers.console.fields import Field, fields_of
from traingate.readers.console.prefixes import Prefix
from traingate.readers.tracks import Family
from traingate.readers.vocabulary import COUNTERS, EPOCH, EVALUATION, NEVER, PLACE, RANK, STEP, TOTAL, Meaning

HEADING = "heading"  # the metric of a line such as `Epoch 3/10`, which only marks a place in the log
STEP_HEADING = "step heading"  # of a line that gives the step of the values in the lines below it
HEADINGS = (HEADING, STEP_HEADING)

# A line is parsed only if it holds one of these, in any letter case.
CLUES = (
    *("loss", "cost", "0 train ", "trl:", "tel:", "norm", "lr", "rate", "epoch 0", "val", "test", "dev"),
    *("time", "timing", "duration", "latency", "/s", "/it", "/batch", "sec", "per_", "per ", "put", "ps"),
    *("xent", "nll", "entropy", "gpu_mem", " l_", "[step=", "[batch=", "global_step: "),
)
_HEADING = re.compile(r"Epoch (0{1,9})/0{1,9} *$")
# OLMo, Composer and Coqui.
_STEP_HEADING = re.compile(r"(?:\[(?:step|batch)=|-- GLOBAL_STEP: )(0{1,12})(?:/0{1,12}(?:,[^\]]{1,60})?\]:?)? *$")
# tqdm, with and without a total. Its rate is smoothed and its times are totals, so neither is a metric.
_BAR = re.compile(
    r"(?:%\|[^|]{0,1200}+\| {0,9}(?P<place>[0.]{1,12}[kMG]?)/(?P<total>[0.]{1,12}[kMG]?)"
    r"|(?<![0.])(?P<count>[0.]{1,12})(?: ?[A-Za-z]{1,12}|/\?|/0{1,12}))"
    r" \[[0:]{4,12}(?=<|, {1,4}[0?])(?:<[0:?]{1,12})?(?:, {1,4}[0.?]{1,12} ?[A-Za-z]{1,9}/ ?[A-Za-z]{1,9})?"
)
_SPLIT = re.compile(r"""(?i)\b(?:split|mode|phase|stage|task)["']?[:=] ?["']?(?:val|eval|test)""")
_LOSSES = frozenset({"loss", "eval_loss"})
_MOST_ROWS = 256  # of one line; past that, only losses that aren't finite are read


class Slot(NamedTuple):
    """Where a column's number stands in the line."""

    start: int
    end: int
    scale: float = 1.0
    form: str = "decimal"  # or `count`, where a comma parts thousands, or `name` for a host


class Kind(NamedTuple):
    """The columns that some rows share."""

    families: tuple[Family, ...]
    counters: tuple[str, ...]


class Row(NamedTuple):
    kind: Kind
    slots: tuple[Slot, ...]  # one for each family, then one for each counter


def rows_of(shape: str, prefix: Prefix) -> list[Row]:
    body = shape[prefix.end :]
    lower = body.lower()
    if not ("0" in body or "nan" in lower or "inf" in lower or "\x9e" in body):
        return []
    if heading := _HEADING.match(body):
        slot = Slot(prefix.end + heading.start(1), prefix.end + heading.end(1))
        return [Row(Kind((Family(HEADING, HEADING, NEVER, style="keras"),), ()), (slot,))]
    if "loss" not in lower and (heading := _STEP_HEADING.search(body[-200:])):
        start, end = (len(shape) - len(heading.string) + at for at in heading.span(1))
        return [Row(Kind((Family(STEP_HEADING, STEP_HEADING, NEVER),), ()), (Slot(start, end),))]
    rows: list[Row] = []
    for offset, part, bar in _parts(body):
        dialect = dialect_of_bar(part) if bar else dialect_of(part)
        if dialect.weight is None:
            continue
        text, counters = _prepare(part, dialect, bar)
        fields = fields_of(text, dialect.names, evaluating=bool(_SPLIT.search(text)))
        for record in _records(fields):
            if len(rows) < _MOST_ROWS or any(_is_lost_loss(field, text) for field in record):
                line = _Line(text, prefix.end + offset, prefix, dialect, "bar" if bar else dialect.style)
                rows += _rows(record + counters, line)
    return rows


class _Line(NamedTuple):
    text: str
    offset: int
    prefix: Prefix
    dialect: Dialect
    style: str


def _parts(body: str) -> Iterator[tuple[int, str, re.Match[str] | None]]:
    """Parts a line after each progress bar, since a bar ends with no line feed and the next print is glued to it."""
    start = 0
    while " [0" in body and (bar := _BAR.search(body, start)):
        end = body.find("]", bar.end()) + 1 or len(body)
        part = body[start:end]
        yield start, part, _BAR.search(part)
        start = end
    if start < len(body):
        yield start, body[start:], None


def _prepare(part: str, dialect: Dialect, bar: re.Match[str] | None) -> tuple[str, list[Field]]:
    """Blank out what would mislead the grammar, and find the counters that have no name."""
    found = bar or (re.search(dialect.counters, part) if dialect.counters else None)
    counters = []
    if found:
        for name, digits in found.groupdict().items():
            if digits and not digits.strip("0"):
                metric = PLACE if name == "count" else name
                counters.append(Field(Meaning(metric, metric, 3), *found.span(name)))
        start = len(part[: found.start()].rstrip("0")) if found[0].startswith("%") else found.start()
        part = part[:start] + ";" * (found.end() - start) + part[found.end() :]
    if dialect.ignore:
        part = re.sub(dialect.ignore, lambda match: " " * len(match[0]), part)
    return part, counters


def _records(fields: Iterator[Field]) -> Iterator[list[Field]]:
    """Lines that were glued together are told apart by a name that comes again."""
    record: list[Field] = []
    seen: set[tuple[str, str]] = set()
    for field in fields:
        key = field.meaning[:2]
        if key in seen and field.meaning.metric in {STEP, EPOCH, RANK, "loss"} and _has_metric(record):
            yield record
            record, seen = [], set()
        if key not in seen or field.meaning.metric in _LOSSES:
            record.append(field)
        seen.add(key)
    if _has_metric(record):
        yield record


def _has_metric(record: list[Field]) -> bool:
    return any(field.meaning.metric not in COUNTERS for field in reversed(record))


def _is_lost_loss(field: Field, text: str) -> bool:
    return field.meaning.metric in _LOSSES and "0" not in text[field.start : field.end]


def _rows(record: list[Field], line: _Line) -> Iterator[Row]:
    best: dict[str, Field] = {}
    for field in record:
        rival = best.get(field.meaning.metric)
        if rival is None or _standing(field) > _standing(rival):
            best[field.meaning.metric] = field
    counters = {name: _slot(best[name], line) for name in (STEP, EPOCH, PLACE, TOTAL, RANK) if name in best}
    if line.prefix.speaker:
        counters[RANK] = Slot(*line.prefix.speaker, form="name" if line.prefix.kind == "host" else "count")
    if not ("loss" in best and (STEP in best or PLACE in best)):
        best = {metric: field for metric, field in best.items() if not field.meaning.vague}
    if line.style == "keras" and "loss" not in best:
        return  # Keras draws the same bar for a download and for `predict`
    measures = [field for metric, field in sorted(best.items()) if metric not in COUNTERS]
    # A loss that lost to another on its line matters only if it isn't finite.
    spoilt = [field for field in record if _is_lost_loss(field, line.text) and field not in measures[:9]]
    for fields, weight in [(measures, line.dialect.weight or NEVER), *(([field], NEVER) for field in spoilt[:9])]:
        if fields:
            families = tuple(_family(field, best, line, weight) for field in fields)
            slots = (*(_slot(field, line) for field in fields), *counters.values())
            yield Row(Kind(families, tuple(counters)), slots)


def _standing(field: Field) -> tuple[bool, float]:
    # Beside a current value, a mean or a part never wins, even where only that one is called `train`.
    return field.meaning.weight >= 1, field.meaning.weight


def _slot(field: Field, line: _Line) -> Slot:
    counts = field.meaning.metric in COUNTERS - {EPOCH} or field.meaning.metric in {"throughput", "loss_scale"}
    start = field.start + (field.meaning.metric == RANK and line.text[field.start] == "-")
    return Slot(line.offset + start, line.offset + field.end, field.scale, "count" if counts else "decimal")


def _family(field: Field, best: dict[str, Field], line: _Line, weight: float) -> Family:
    metric = field.meaning.metric
    counter = next((best[name].meaning.label for name in (STEP, PLACE, EPOCH) if name in best), "")
    if weight == NEVER and metric == "throughput" and line.dialect.name == "closing summary":
        weight = 0.01
    alone = not counter and (metric == "loss" or "loss" not in best)
    return Family(
        metric,
        field.meaning.label,
        field.meaning.weight * weight * (1.5 if STEP in best or PLACE in best else 1),
        counter=counter,
        dialect=line.dialect.name,
        style=line.style,
        doubtful=alone and metric != EVALUATION and (metric == "lr" or field.assigned),
        vague=field.meaning.vague,
        numbered=line.prefix.kind == "number",
    )
