"""`--speculative-tokens auto`: picks the number of draft tokens that gives the most tokens a
second, from the acceptance rate and the step times that were seen."""

from collections import Counter
from collections.abc import Sequence

from disagg.engine.plan import AUTO_DRAFTS, AUTO_MOST_TOKENS

_MEMORY = 0.95  # of the acceptance counts, from one step to the next
_FIRST_RATE, _FIRST_WEIGHT = 0.7, 1e-9  # until there is evidence, or when it has all faded
_GUESSED_COST = 0.2  # of a draft token, in plain steps, until a step has been timed
# So many steps of every period try a neighbour of the best length, or no estimate could change.
_PERIOD, _TRIAL = 192, 4


class DraftLength:
    def __init__(self) -> None:
        self._accepted = self._tried = 0.0
        self._seconds: dict[int, dict[int, float]] = {}  # by the size of the batch, then the length
        self._steps, self._last_timed = 0, -1

    def choose(self, available: Sequence[int]) -> int:
        """For a step whose decodes could each use so many draft tokens."""
        batch, counts = len(available), Counter(available)
        lengths = [n for n in AUTO_DRAFTS if not n or batch * (1 + n) <= AUTO_MOST_TOKENS]
        rate = (self._accepted + _FIRST_RATE * _FIRST_WEIGHT) / (self._tried + _FIRST_WEIGHT)
        self._accepted, self._tried = self._accepted * _MEMORY, self._tried * _MEMORY

        def tokens_a_second(length: int) -> float:
            gains = (
                k * rate**n for most, k in counts.items() for n in range(min(most, length) + 1)
            )
            return sum(gains) / self._cost(batch, length)

        best = lengths.index(max(lengths, key=tokens_a_second))
        self._steps += 1
        period, step = divmod(self._steps, _PERIOD)
        if period and step < _TRIAL:
            best += 1 if not best or (period % 2 and best + 1 < len(lengths)) else -1
        return lengths[min(best, len(lengths) - 1)]

    def record_acceptance(self, drafts: int, accepted: int) -> None:
        self._accepted += accepted
        self._tried += min(accepted + 1, drafts)  # those after a wrong one say nothing

    def record_step(self, batch: int, length: int, seconds: float) -> None:
        """Of a step that only decoded. Its time includes the proposals of the step before, so it
        counts only if that had the same length."""
        if length == self._last_timed:
            known = self._seconds.setdefault(_size(batch), {})
            old = known.get(length, seconds)
            known[length] = old + (min(seconds, 2 * old) - old) / 3
        self._last_timed = length

    def _cost(self, batch: int, length: int) -> float:
        known = self._seconds.get(_size(batch)) or {0: 1.0}
        near = min(known, key=lambda other: abs(other - length))
        return known[near] * (1 + _GUESSED_COST * length) / (1 + _GUESSED_COST * near)


def _size(batch: int) -> int:
    """Batches that take about equally long: those that share their three leading bits."""
    return batch >> (dropped := max(batch.bit_length() - 3, 0)) << dropped
