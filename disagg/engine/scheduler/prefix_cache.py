"""Prefix cache: reuses the KV pages and state snapshots of earlier requests.

A model with recurrent state can resume only from a snapshot: a copy of its slot at a page boundary.
Snapshots are large, so they are taken only at a prompt's last boundary, where it diverges from an
earlier prompt, and at a reply's latest boundary.

Nothing is published until a later token has been sampled from finite logits.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.common.page_hashes import extend_hashes
from disagg.engine.request import Request
from disagg.kv_cache.shared_allocator import SharedAllocator


class Match(NamedTuple):
    """A request's cached prefix."""

    pages: list[int]  # every leading page that is cached, short of the last token
    usable: int  # as many of them as computing can go on from
    snapshot: int | None  # the state after those


NO_MATCH = Match([], 0, None)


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
        page_size: int,
        snapshots: int | None,
        saved_from: int | None,
        reads_ahead: bool,
    ) -> None:
        self._saved_from, self._ahead = saved_from, int(reads_ahead)
        self._pages, self._page_size, self._stateful = pages, page_size, snapshots is not None
        self.snapshots = SharedAllocator(snapshots or 0)
        self._entries: dict[Request, _Entry] = {}

    def match(self, request: Request) -> Match:
        page_hashes = self._hashes(request)[: (len(request.tokens) - 1) // self._page_size]
        pages = self._pages.find_run(page_hashes)
        if not self._stateful:
            return Match(pages, len(pages), None)
        for count in range(len(pages), 0, -1):
            if (snapshot := self.snapshots.find(page_hashes[count - 1])) is not None:
                return Match(pages, count, snapshot)
        return Match(pages, 0, None)

    def in_progress(self) -> list[tuple[int, bytes]]:
        """The middle page, and its hash, of each prompt that is being prefilled. A request that
        shares it should wait, and will then find most of that work cached."""
        return [
            (middle, request.page_hashes[middle])
            for request, entry in self._entries.items()
            if request.runnable and len(request.page_hashes) - entry.published_pages > 2
            for middle in [(entry.published_pages + len(request.page_hashes)) // 2]
        ]

    def shares_prefix(self, request: Request, in_progress: list[tuple[int, bytes]]) -> bool:
        page_hashes = self._hashes(request)
        return any(
            page < len(page_hashes) and page_hashes[page] == key for page, key in in_progress
        )

    def admit(self, request: Request, match: Match) -> None:
        """Starts a request's record. It already holds its share of `match.pages`."""
        size = self._page_size
        entry = self._entries[request] = _Entry(request.computed // size)
        if not request.runnable:  # its state comes from outside
            return
        if match.snapshot is not None:
            self.snapshots.hold([match.snapshot])
            entry.restored_from = match.snapshot
        if self.snapshots.capacity:
            boundaries = {len(match.pages), (len(request.tokens) - 1) // size}
            entry.wanted = sorted(page * size for page in boundaries if page > match.usable)

    def reach(self, request: Request, count: int) -> int:
        """How many of the request's next `count` tokens one step may compute. A chunk ends at a
        snapshot, unless that is its only one and the layers can save it mid-chunk."""
        offsets = [position - request.computed for position in self._entries[request].wanted]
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
        if not self.snapshots.free:
            return None, 0
        (snapshot,) = self.snapshots.take(1)
        entry.taken.append((position, snapshot))
        return snapshot, position - request.computed if position < end else 0

    def publish(self, request: Request) -> None:
        """Makes the request's full pages and snapshots available to later requests."""
        entry, size = self._entries[request], self._page_size
        proven = len(request.tokens) - self._ahead
        self._end_restoring(entry)
        if proven // size > entry.published_pages:
            page_hashes = self._hashes(request)
            for page in range(entry.published_pages, len(page_hashes)):
                self._pages.publish(page_hashes[page], request.pages[page])
            entry.published_pages = len(page_hashes)
        while entry.taken and entry.taken[0][0] <= proven:
            position, snapshot = entry.taken.pop(0)
            key = request.page_hashes[position // size - 1]
            self.snapshots.publish(key, snapshot)
            self.snapshots.release([snapshot])
            if position > request.prompt_length:
                self._withdraw_snapshot(entry.reply_hash)
                entry.reply_hash = key

    def invalidate(self, request: Request) -> None:
        """Evicts all that a request read, after its logits were not finite."""
        self._pages.withdraw(request.pages)
        for key in request.page_hashes:
            self._withdraw_snapshot(key)

    def leave(self, request: Request) -> None:
        entry = self._entries.pop(request)
        self._end_restoring(entry)
        self.snapshots.release([snapshot for _, snapshot in entry.taken])

    def _hashes(self, request: Request) -> list[bytes]:
        return extend_hashes(
            request.page_hashes, request.tokens, self._page_size, request.salt, self._ahead
        )

    def _end_restoring(self, entry: _Entry) -> None:
        if entry.restored_from is not None:
            self.snapshots.release([entry.restored_from])
            entry.restored_from = None

    def _withdraw_snapshot(self, key: bytes) -> None:
        if (snapshot := self.snapshots.find(key)) is not None:
            self.snapshots.withdraw([snapshot])
