"""Turns digits into numbers, one at a time or a column at once. Both ways give the same bits."""

import re
import zlib
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from traingate.model.evidence import Floats

Bytes = NDArray[np.uint8]

_FLOATS = msgspec.json.Decoder(list[float])
_PLAIN = re.compile(r"([-+]?)(0*)\.?(0*)(?:[eE]([-+]?)(0+))?")
# A whole number under 2**53 and a power of ten up to this are both exact, so their product or quotient is
# rounded once, just as `float` rounds.
_EXACT_DIGITS, _EXACT_POWER = 15, 22
_POWERS = np.array([float(10**power) for power in range(_EXACT_POWER + 1)])


def number(text: bytes, form: str = "decimal") -> float:
    if form == "name":
        return -2.0 - zlib.crc32(text)  # a host has no rank, so it gets a number that no rank has
    try:
        return float(text)
    except ValueError:
        groups_thousands = form == "count" or b"." in text or text.count(b",") > 1
        text = text.replace(b",", b"" if groups_thousands else b".")
        return float(text.replace("\N{MINUS SIGN}".encode(), b"-").replace("\N{INFINITY}".encode(), b"inf"))


def numbers(block: Bytes, starts: NDArray[np.intp], shape: str, form: str) -> Floats:
    """The numbers of one shape that begin at `starts`."""
    texts = np.ndarray(len(block) - len(shape) + 1, f"S{len(shape)}", block, strides=(1,))[starts]
    plain = _PLAIN.fullmatch(shape) if form != "name" else None
    if not plain:
        distinct, which = np.unique(texts, return_inverse=True)
        return np.array([number(text, form) for text in distinct.tolist()])[which]
    if len(plain[2]) + len(plain[3]) > _EXACT_DIGITS:
        return _parsed(texts)
    digits = texts.view(np.uint8).reshape(len(starts), len(shape))
    values = _whole(digits, [*range(*plain.span(2)), *range(*plain.span(3))]).astype(np.float64)
    if plain[5]:
        exponents = _whole(digits, range(*plain.span(5))) * (-1 if plain[4] == "-" else 1) - len(plain[3])
        if np.abs(exponents).max() > _EXACT_POWER:
            return _parsed(texts)
        powers = _POWERS[np.abs(exponents)]
        values = np.where(exponents < 0, values / powers, values * powers)
    else:
        values /= _POWERS[len(plain[3])]
    return -values if plain[1] == "-" else values


def _parsed(texts: NDArray[np.bytes_]) -> Floats:
    """msgspec rounds as `float` does and is several times as fast, but takes only what JSON allows."""
    try:
        return np.array(_FLOATS.decode(b"[%b]" % b",".join(texts.tolist())), np.float64)
    except msgspec.DecodeError:
        return np.fromiter(map(float, texts.tolist()), np.float64, len(texts))


def _whole(digits: Bytes, places: Sequence[int]) -> NDArray[np.int64]:
    total = np.zeros(len(digits), np.int64)
    for place in places:
        total *= 10
        total += digits[:, place]
    total -= ord("0") * (10 ** len(places) // 9)
    return total
