"""Finds which of many lines hold which of many words, at a small cost for a line that holds none."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

_LONG_TEXT = 20_000
_BITS = 20


class Screen:
    def __init__(self, lines: list[str]) -> None:
        self._text = "\n".join(lines)
        self._starts = [0, *accumulate(len(line) + 1 for line in lines)]

    def lines_with(self, words: tuple[str, ...], *, any_case: bool = False) -> Iterator[tuple[str, int]]:
        """Each word with the index of each line that holds it."""
        text = self._text.encode("latin-1").lower().decode("latin-1") if any_case else self._text
        for word in filter(text.__contains__, _plausible(words, text) if len(text) > _LONG_TEXT else words):
            at = text.find(word)
            while at >= 0:
                line = bisect_right(self._starts, at)
                yield word, line - 1
                at = text.find(word, self._starts[line])


def _plausible(words: tuple[str, ...], text: str) -> Iterable[str]:
    """One pass over the text rules out each word with four letters in a row that are nowhere in it."""
    seen = np.zeros(1 << _BITS, bool)
    seen[_hashes(text)] = True
    return (word for word, hashes in zip(words, _hashes_of_words(words), strict=True) if seen[hashes].all())


@lru_cache(maxsize=8)
def _hashes_of_words(words: tuple[str, ...]) -> list[NDArray[np.uint32]]:
    return [_hashes(word) for word in words]


def _hashes(text: str) -> NDArray[np.uint32]:
    fours: NDArray[np.uint32] = np.ndarray(max(0, len(text) - 3), np.uint32, text.encode("latin-1"), strides=(1,))
    return fours * np.uint32(2654435761) >> np.uint32(32 - _BITS)
