"""Reading other tools' JSON, in which any part may be absent."""

from typing import Any


def dig(value: Any, *keys: str) -> Any:
    """Follow keys through maps. None where one is missing, or a tool has put `"N/A"` in its place."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
