"""Users' text, made safe to show. Each format adds its own escaping on top of `visible`."""

import re

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\))")
# Control characters, marks that reorder or hide text, and all that XML or UTF-8 can't hold.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u200b\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff\ufffe\uffff]",
)
# The Actions runner trims a line before it looks for `::`. It finds the older `##[` anywhere in a line.
_COMMAND = re.compile(r"^(?:[^\S\n]|[\u200c-\u200f])*(?=::)|##(?=\[)", re.MULTILINE)
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")


def visible(text: str) -> str:
    """Drop colours, and spell out control characters other than newlines and tabs."""
    if text.isprintable():
        return text
    text = _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def plain(text: str) -> str:
    """Text that can neither drive a terminal nor be a workflow command. It keeps its lines."""
    text = visible(text)
    return _COMMAND.sub(r"\g<0>\\", text) if "::" in text or "##[" in text else text


def one_line(text: str, limit: int = 2000) -> str:
    """Like `visible`, on one line of bounded length."""
    return visible(shorten(text, limit)).replace("\n", " ").replace("\t", "    ")


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def csv_cell(text: str) -> str:
    """A cell that no spreadsheet takes for a formula. Quoting is left to the `csv` module."""
    text = visible(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
