"""Finds a sequence's cached prefix over all tiers, and brings it to the device."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from disagg.engine.scheduler.tiers import StateRow, Swap, Tier, Tiers
from disagg.kv_cache.moves import Kind


class Match(NamedTuple):
    """The leading pages of a sequence that are to be reused."""

    keys: Sequence[bytes] = ()
    tiers: Sequence[Tier] = ()  # of each
    state: Tier | None = None  # of the snapshot after them, if one is needed
    found: int = 0  # leading pages that some tier has
    usable: int = 0  # as many of those as computing could go on from

    @property
    def on_device(self) -> bool:
        return not (any(self.tiers) or self.state)


NO_MATCH = Match()


class Lookup:
    def __init__(self, tiers: Tiers, page_size: int, stateful: bool) -> None:
        self._tiers, self._page_size, self.stateful = tiers, page_size, stateful
        self._pages = tiers.device[Kind.PAGE]

    def longest(self, keys: Sequence[bytes], with_state: bool = True) -> Match:
        """All that is cached. It changes nothing, so another thread may ask, for an estimate."""
        return self._within(keys, self._tiers.locate(keys), Tier.DISK, with_state)

    def quickest(self, keys: Sequence[bytes], with_state: bool = True) -> Match:
        """What is cached in the tiers that are quicker to load from than computing is."""
        tiers = self._tiers.locate(keys)
        longest = self._within(keys, tiers, Tier.DISK, with_state)
        if longest.on_device:
            return longest
        slowest = max([*longest.tiers, longest.state or Tier.DEVICE])
        shorter = [self._within(keys, tiers, tier, with_state) for tier in Tier if tier < slowest]
        if (best := max(longest, *shorter, key=self._saving)) is not longest:
            self._tiers.speeds.passed_over(slowest.label)
        return best._replace(usable=longest.usable)

    def pages_needed(self, match: Match, total: int) -> int:
        """The free pages that `claim` uses up."""
        resident = self._pages.find_all(match.keys)
        return total - len(resident) + self._pages.count_free(resident)

    def claim(self, match: Match, total: int) -> list[int] | None:
        """Holds `total` pages: first the match's, with blank ones for those yet to be loaded.
        Returns None while the pages that it would evict are being offloaded."""
        pages, host = self._pages, self._tiers.host[Kind.PAGE]
        pages.hold(resident := pages.find_all(match.keys))
        # Offloads must not push the rest of the match out of the host.
        host.hold(sources := host.find_all(match.keys) if any(match.tiers) else [])
        ready = pages.reclaim(total - len(resident))
        host.release(sources)
        if not ready:
            pages.release(resident)
            return None
        shared, blank = iter(resident), iter(pages.take(total - len(resident)))
        return [next(blank if tier else shared) for tier in match.tiers] + list(blank)

    def load(
        self,
        match: Match,
        pages: Sequence[int],
        state: StateRow | None,
        then: Callable[[bool], object],
        swap: Swap | None = None,
    ) -> None:
        """Fills the claimed `pages`, and `state` unless that is None. A swap follows the match."""
        places = zip(match.keys, match.tiers, pages, strict=False)
        states = {match.keys[-1]: state.row} if state and not swap else {}
        wanted = {key: page for key, tier, page in places if tier}, states
        own = list(pages[len(match.keys) :][: len(swap.units[Kind.PAGE])]) if swap else []
        self._tiers.load(wanted, state, (swap, own) if swap else None, then)

    def _within(
        self, keys: Sequence[bytes], tiers: list[Tier], slowest: Tier, with_state: bool
    ) -> Match:
        slower = (tiers.index(tier) for tier in Tier if tier > slowest and tier in tiers)
        count, state = min(slower, default=len(tiers)), None
        while count and with_state and self.stateful:
            state = self._tiers.where(Kind.STATE, keys[count - 1])
            if state is not None and state <= slowest:
                break
            count, state = count - 1, None
        return Match(keys[:count], tiers[:count], state, len(tiers), count)

    def _saving(self, match: Match) -> float:
        page_bytes, state_bytes = self._tiers.unit_bytes
        nbytes = Counter(
            {tier.label: match.tiers.count(tier) * page_bytes for tier in Tier if tier}
        )
        if match.state:
            nbytes[match.state.label] += state_bytes
        return self._tiers.speeds.saving(len(match.keys) * self._page_size, nbytes)
