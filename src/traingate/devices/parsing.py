"""The few shapes in which vendors' tools print."""

import json
import re
from typing import Any

# What a parser raises for output that is not in its tool's format.
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)

_NUMBER = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:%|[A-Za-z]+)?\s*")


def number(value: object) -> float | None:
    """The number in `81559`, `"226 W"` or `{"value": 5, "unit": "%"}`; None for `N/A` and its kin."""
    if isinstance(value, dict):
        value = value.get("value")
    if isinstance(value, int | float):
        return float(value)
    found = _NUMBER.fullmatch(str(value))
    return float(found[1]) if found else None


def whole(value: object, per: int = 1) -> int | None:
    amount = number(value)
    return None if amount is None else int(amount / per)


def rows(text: str, fields: str) -> list[dict[str, str]]:
    """Headerless CSV whose first field is an index. Warnings among the rows are passed over."""
    names = fields.split(",")
    lines = [[cell.strip() for cell in line.split(",")] for line in text.splitlines() if line.strip()]
    found = [dict(zip(names, cells, strict=True)) for cells in lines if cells[0].isdigit()]
    if lines and not found:
        raise ValueError("no row begins with a device's index")
    return found


def document(text: str) -> Any:
    """The JSON in a text. AMD's tools print warnings around it."""
    for start in re.finditer(r"^\s*(?=[\[{])", text, re.MULTILINE):
        try:
            return json.JSONDecoder().raw_decode(text, start.end())[0]
        except json.JSONDecodeError:
            if text[start.end() + 1 :].lstrip()[:1] in '"{[':
                raise  # cut off: what follows is only a part of it
    raise ValueError("there is no JSON in it")
