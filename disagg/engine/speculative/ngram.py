"""N-gram draft tokens (prompt lookup): what followed the request's last tokens the time before.
They need no model, and are right wherever a reply repeats its input, as a code edit does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

GRAM = 3
_FIRST, _SECOND = 1_000_003, 8191
_LEAST_BITS = 12


class NgramIndex:
    """One request's. It follows a match for as long as that holds, and otherwise looks up the
    latest occurrence in a hash table, so a step takes the same time at any length."""

    def __init__(self) -> None:
        self._ends = np.zeros(0, np.int32)  # by a gram's hash: the place after it, or 0
        self._seen = 0  # tokens
        self._distance = 0  # back to the match that is being followed

    def following(self, tokens: Sequence[int], count: int) -> list[int]:
        """A guess at the next `count` tokens, or none. `tokens` may only grow between calls."""
        end = len(tokens)
        if end <= GRAM:
            return []
        if 2 * end > len(self._ends):
            self._rebuild(tokens)
        mask = len(self._ends) - 1
        for place in range(self._seen, end):
            self._ends[_hash(*tokens[place - GRAM : place]) & mask] = place
        self._seen, last = end, tokens[end - GRAM :]
        for place in (end - self._distance, int(self._ends[_hash(*last) & mask])):
            if GRAM <= place < end and tokens[place - GRAM : place] == last:
                self._distance = end - place
                return [tokens[place + n % self._distance] for n in range(count)]
        self._distance = 0
        return []

    def _rebuild(self, tokens: Sequence[int]) -> None:
        ids, self._seen = np.array(tokens, np.int64), len(tokens)
        self._ends = np.zeros(1 << max(_LEAST_BITS, len(ids).bit_length() + 2), np.int32)
        hashes = _hash(ids[:-3], ids[1:-2], ids[2:-1]) & len(self._ends) - 1
        np.maximum.at(self._ends, hashes, np.arange(GRAM, len(ids), dtype=np.int32))


def _hash(first: Any, second: Any, third: Any) -> Any:
    """Of token ids, or of arrays of them."""
    return first * _FIRST + second * _SECOND + third
