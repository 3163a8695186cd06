"""Prefix cache: reuses the KV pages and state snapshots of earlier requests.

A model with recurrent state can resume only from a snapshot: a copy of its slot at a page boundary.
Snapshots are large, so they are taken only at a prompt's last boundary, a chunk before that in a
long prefill, where a prompt diverges from an earlier one, and at a reply's latest boundary.

Nothing is published until a later token has been sampled from finite logits.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.common.metrics import WorkerMetrics
from disagg.common.page_hashes import extend_hashes
from disagg.engine.request import Request, Route
from disagg.engine.scheduler.catalog import Catalog
from disagg.engine.scheduler.loans import Loans
from disagg.engine.scheduler.lookup import NO_MATCH, Lookup, Match
from disagg.engine.scheduler.tiers import StateRow, Swap, Tier, Tiers, TierSizes
from disagg.kv_cache.moves import Kind
from disagg.kv_cache.shared_allocator import SharedAllocator

LEAST_SAVED_TOKENS = 4096  # by a snapshot that the next turn will seldom need


class Start(NamedTuple):
    """How a waiting request would begin."""

    match: Match
    route: Route
    computed: int  # tokens
    swap: Swap | None = None


class _Swapped(NamedTuple):
    swap: Swap
    published_pages: int  # before the swap's: the tiers have those by their hashes
    computed: int


@dataclass
class _Entry:
    """The prefix cache's record of a running request. Positions count tokens."""

    published_pages: int
    restored_from: int | None = None  # a snapshot, held until the first draw
    wanted: list[int] = field(default_factory=list)  # positions to take snapshots at
    taken: list[tuple[int, int]] = field(default_factory=list)  # position, unpublished snapshot
    reply_hash: bytes = b""  # of the reply's latest snapshot


class PrefixCache:
    """Finds and publishes prefixes. `snapshots` is None for a model without recurrent state, and
    `saved_from` is its layout's. An MTP layer `reads_ahead`: a page's hash then covers the next
    token too."""

    def __init__(
        self,
        pages: SharedAllocator,
        slots: SharedAllocator,
        page_size: int,
        chunk_size: int,
        snapshots: int | None,
        saved_from: int | None,
        reads_ahead: bool,
        sizes: TierSizes,
        metrics: WorkerMetrics,
    ) -> None:
        self._saved_from, self._chunk_size, self.ahead = saved_from, chunk_size, int(reads_ahead)
        self._pages, self._slots, self._page_size = pages, slots, page_size
        self.snapshots = SharedAllocator(snapshots or 0)
        self.tiers = Tiers(pages, self.snapshots, slots.capacity, sizes, metrics)
        self.lookup = Lookup(self.tiers, page_size, stateful=snapshots is not None)
        self.loans = Loans(self.tiers, self.lookup)
        self.catalog = Catalog(self.tiers, page_size, metrics)
        self._entries: dict[Request, _Entry] = {}
        self._swapped: dict[Request, _Swapped] = {}

    def start_of(self, request: Request) -> Start | None:
        """None while the request is still being swapped out."""
        size, route = self._page_size, request.route
        if swapped := self._swapped.get(request):
            if not swapped.swap.saved:
                return None
            keys = request.page_hashes[: swapped.published_pages]
            if (match := self.lookup.longest(keys, with_state=False)).found == len(keys):
                return Start(match, route, swapped.computed, swapped.swap)
            self.drop_swap(request)
        if request.scoring:
            return Start(NO_MATCH, route, 0)
        keys = self._hashes(request)[: (len(request.tokens) - 1) // size]
        match = self.lookup.quickest(keys)
        if route is Route.IMPORT:
            if request.local_from is not None and len(match.keys) * size >= request.local_from:
                route = Route.LOCAL
            elif self.lookup.stateful:  # its state comes from outside
                match = self.lookup.quickest(keys, with_state=False)
        return Start(match, route, len(match.keys) * size)

    def in_progress(self) -> list[tuple[int, bytes]]:
        """The middle page, and its hash, of each prompt that is being prefilled, transferred or
        loaded. A request that shares it should wait, and will then find most of it cached."""
        return [
            (middle, request.page_hashes[middle])
            for request, entry in self._entries.items()
            if len(request.page_hashes) - entry.published_pages > 2
            for middle in [(entry.published_pages + len(request.page_hashes)) // 2]
        ]

    def shares_prefix(self, request: Request, in_progress: list[tuple[int, bytes]]) -> bool:
        page_hashes = self._hashes(request)
        return any(
            page < len(page_hashes) and page_hashes[page] == key for page, key in in_progress
        )

    def admit(self, request: Request, start: Start, then: Callable[[bool], object]) -> None:
        """Starts the record of a request that holds its pages and slot. `then` is called, now or
        after a load, with whether its first `start.computed` tokens are on the device."""
        size, match, swap = self._page_size, start.match, start.swap
        entry = self._entries[request] = _Entry(match.tiers.count(Tier.DEVICE))
        if match.state is Tier.DEVICE:
            request.restore = entry.restored_from = self.snapshots.find(match.keys[-1])
            self.snapshots.hold(self.snapshots.find_all(match.keys[-1:]))
        if self.snapshots.capacity and start.route is not Route.IMPORT:
            boundaries = self._snapshot_positions(match.found * size, len(request.tokens))
            entry.wanted = sorted(position for position in boundaries if position > start.computed)

        def loaded(whole: bool) -> None:
            entry.published_pages = len(match.keys) * whole
            then(whole)

        if match.on_device and not swap:
            return loaded(True)
        state = self._slot_of(request) if match.state or swap else None
        self.lookup.load(match, request.pages, state, loaded, swap)
        self.drop_swap(request)

    def swap_out(self, request: Request) -> None:
        """Saves what a preempted request has that is not published, if the host has room."""
        if not (self.tiers.host[Kind.PAGE].capacity and request.computed):
            return
        if request.restore is not None:  # it has not run, so its slot has no state yet
            return
        published = self._entries[request].published_pages
        own = request.pages[published : -(-request.computed // self._page_size)]
        if swap := self.tiers.swap_out(own, self._slot_of(request)):
            self._swapped[request] = _Swapped(swap, published, request.computed)

    def drop_swap(self, request: Request) -> None:
        if swapped := self._swapped.pop(request, None):
            self.tiers.drop(swapped.swap)

    def awaits_snapshot(self, request: Request, end: int) -> bool:
        """Whether a chunk that ends at `end` should wait for a snapshot that is being offloaded."""
        wanted, snapshots = self._entries[request].wanted, self.snapshots
        return bool(wanted and wanted[0] <= end and snapshots.free and not snapshots.reclaim(1))

    def reach(self, request: Request, count: int) -> int:
        """How many of the request's next `count` tokens one step may compute. A chunk ends at a
        snapshot, unless that is its only one and the layers can save it mid-chunk."""
        wanted = (position - request.computed for position in self._entries[request].wanted)
        offsets = [offset for offset in wanted if offset <= count]
        if len(offsets) == 1 and self._saved_from is not None and offsets[0] >= self._saved_from:
            return count
        return min([count, *offsets])

    def take_snapshot(self, request: Request, end: int, decoding: bool) -> tuple[int | None, int]:
        """Allocates any snapshot due in a step that ends at `end`: its `save` and `save_offset`."""
        entry = self._entries[request]
        if entry.wanted and entry.wanted[0] <= end:
            position = entry.wanted.pop(0)
        elif decoding and end % self._page_size == 0:
            position = end
        else:
            return None, 0
        if not self.snapshots.reclaim(1):
            return None, 0
        (snapshot,) = self.snapshots.take(1)
        entry.taken.append((position, snapshot))
        return snapshot, position - request.computed if position < end else 0

    def publish(self, request: Request) -> None:
        """Makes the request's full pages and snapshots available to later requests."""
        entry, size = self._entries[request], self._page_size
        proven = len(request.tokens) - self.ahead
        self._end_restoring(entry)
        if proven // size > entry.published_pages:
            page_hashes = self._hashes(request)
            new = range(entry.published_pages, len(page_hashes))
            self._pages.publish({page_hashes[page]: request.pages[page] for page in new})
            entry.published_pages = len(page_hashes)
        while entry.taken and entry.taken[0][0] <= proven:
            position, snapshot = entry.taken.pop(0)
            key = request.page_hashes[position // size - 1]
            self.snapshots.publish({key: snapshot})
            self.snapshots.release([snapshot])
            if position > request.prompt_length:
                self.tiers.forget(Kind.STATE, [entry.reply_hash])
                entry.reply_hash = key

    def invalidate(self, request: Request) -> None:
        """Evicts all that a request read, after its logits were not finite."""
        self._pages.withdraw(request.pages)
        for kind in Kind:
            self.tiers.forget(kind, request.page_hashes)

    def leave(self, request: Request) -> None:
        entry = self._entries.pop(request)
        self._end_restoring(entry)
        self.snapshots.release([snapshot for _, snapshot in entry.taken])
        if keys := request.page_hashes[: entry.published_pages]:
            self.catalog.add_sequence(keys)
            self.tiers.persist(keys)

    def _snapshot_positions(self, found: int, length: int) -> set[int]:
        """Of a prompt whose first `found` tokens have pages. Agents often rewrite a prompt's last
        few tokens, so a long prefill also saves a chunk before its end, which costs no step."""
        size = self._page_size
        last = (length - 1) // size * size
        earlier = (last - self._chunk_size) // size * size
        worth_it = self._saved_from is not None and earlier - found >= LEAST_SAVED_TOKENS
        return {found, earlier, last} if worth_it and self.snapshots.free > 2 else {found, last}

    def _slot_of(self, request: Request) -> StateRow | None:
        slot, decoded_to = request.slot, request.computed * request.has_decoded
        return StateRow(self._slots, slot, slot, decoded_to) if self.lookup.stateful else None

    def _hashes(self, request: Request) -> list[bytes]:
        return extend_hashes(
            request.page_hashes, request.tokens, self._page_size, request.salt, self.ahead
        )

    def _end_restoring(self, entry: _Entry) -> None:
        if entry.restored_from is not None:
            self.snapshots.release([entry.restored_from])
            entry.restored_from = None
