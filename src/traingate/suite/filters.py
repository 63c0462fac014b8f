"""GitHub's filter patterns for branches, tags and paths. They are not globs: `?` and `+` repeat what is before them."""

import functools
import re
from collections.abc import Sequence

from traingate.suite.nodes import Node, shown

_TOKEN = re.compile(r"\\.|(?<![^/])\*\*/|\*+|\[[^\]]*\]|.", re.DOTALL)


def matches(patterns: Sequence[str], name: str) -> bool:
    """The last pattern that matches decides, and one that starts with `!` decides against."""
    for pattern in reversed(patterns):
        if _compiled(pattern.removeprefix("!")).fullmatch(name):
            return not pattern.startswith("!")
    return False


def check_patterns(node: Node, path: str) -> None:
    for item in node.items:
        try:
            _compiled(item.text.removeprefix("!"))
        except ValueError as error:
            raise item.error(f"{path}: {shown(item.text)} is not a filter pattern: {error}.") from None
    if node.items and all(item.text.startswith("!") for item in node.items):
        raise node.error(f"{path} has only patterns with `!`, so it matches nothing. Put '**' before them.")


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    if not pattern or len(pattern) > 1000:
        raise ValueError("it must have from 1 to 1,000 characters")
    if pattern.startswith(("/", "./", "../")):
        raise ValueError("it could never match. Start it at the repository's root, with no / or ./")
    parts: list[str] = []
    repeatable = False
    for token in _TOKEN.findall(pattern):
        if token in ("?", "+") and not repeatable:
            raise ValueError(f"{token} repeats the character before it. Write \\{token} for the sign itself")
        parts.append(_translated(token))
        repeatable = token[0] not in "*?+"
    return re.compile("".join(parts), re.DOTALL)


def _translated(token: str) -> str:
    if token.startswith("*"):
        return {"*": "[^/]*", "**/": "(?:.*/)?"}.get(token, ".*")
    if token.startswith("["):
        ranges = re.findall(r"(.)(?:-(.))?", token[1:-1])
        if not ranges or any(last and first > last for first, last in ranges):
            raise ValueError("brackets hold characters or ranges, such as [0-9a-f]. Write \\[ for the sign itself")
        return "[" + "".join(re.escape(first) + (last and f"-{re.escape(last)}") for first, last in ranges) + "]"
    return token if token in ("?", "+") else re.escape(token[-1])
