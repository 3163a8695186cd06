"""The prefix cache's history: what it gained and lost, its latest sequences, and why it missed."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from disagg.common.metrics import WorkerMetrics
from disagg.engine.request import Request
from disagg.engine.scheduler.lookup import Match
from disagg.engine.scheduler.tiers import Tier, Tiers
from disagg.kv_cache.moves import Kind

_MOST_LOST, _MOST_SEQUENCES = 100_000, 512


class Catalog:
    """`listener` is told, on the engine's thread, which keys of a kind are now in some tier, and
    which in none. `sequences` has each recent request's page hashes, joined, oldest first."""

    def __init__(self, tiers: Tiers, page_size: int, metrics: WorkerMetrics) -> None:
        self._tiers, self._page_size, self._metrics = tiers, page_size, metrics
        self.listener: Callable[[Kind, list[bytes], list[bytes]], object] = lambda *_: None
        self.sequences: OrderedDict[bytes, bytes] = OrderedDict()  # by the last hash
        self._lost: OrderedDict[bytes, str] = OrderedDict()  # why each page is gone, oldest first

    def update(self) -> None:
        tiers = self._tiers
        for kind in Kind:
            if changed := tiers.take_changes(kind):
                evicted = tiers.absent(kind, changed)
                for key in evicted if kind is Kind.PAGE else ():
                    self._lost[key] = "damaged" if (kind, key) in tiers.damaged else "evicted"
                self.listener(kind, list(changed - evicted), list(evicted))
        while len(self._lost) > _MOST_LOST:
            self._lost.popitem(last=False)
        tiers.damaged.clear()

    def add_sequence(self, keys: Sequence[bytes]) -> None:
        for key in self.sequences.keys() & keys:  # this one extends them
            del self.sequences[key]
        self.sequences[keys[-1]] = b"".join(keys)
        if len(self.sequences) > _MOST_SEQUENCES:
            self.sequences.popitem(last=False)

    def count(self, request: Request, match: Match) -> None:
        """Counts each token of a prompt that is computed here, as a hit or as a miss."""
        self.update()
        size, hits = self._page_size, {tier.label: match.tiers.count(tier) for tier in Tier}
        hits["peer"] = min(request.borrowed_pages, hits["device"])
        hits["device"] -= hits["peer"]
        misses = dict(slower=match.usable - len(match.keys), no_snapshot=match.found - match.usable)
        later = request.page_hashes[match.found : (len(request.tokens) - 1) // size]
        if later and (reason := self._lost.get(later[0])):
            misses[reason] = 0
            for key in later:
                if key not in self._lost and self._tiers.where(Kind.PAGE, key) is None:
                    break
                misses[reason] += 1
        for counter, pages in (
            (self._metrics.prefix_hits, hits),
            (self._metrics.prefix_misses, misses),
        ):
            for label in filter(pages.get, pages):
                counter.labels(label).inc(pages[label] * size)
        rest = len(request.tokens) - size * (len(match.keys) + sum(misses.values()))
        self._metrics.prefix_misses.labels("logprobs" if request.scoring else "new").inc(rest)
