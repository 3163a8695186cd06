"""What requests find in the cache, and what they leave there.

Pages alone restore a model without per-request state. One with state can go on only from a
*checkpoint*: a copy of its slot at a page boundary. They are scarce, so they are taken only at a
prompt's last boundary, where it parts from an earlier one, and at a reply's latest boundary.

Nothing is published until a later token has been drawn from finite logits.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.engine.request import Request
from disagg.engine.scheduler.page_hashes import extend_hashes
from disagg.kv_cache.shared_allocator import SharedAllocator


class Match(NamedTuple):
    pages: list[int]  # every leading page that is cached, short of the last token
    usable: int  # as many of them as computing can go on from
    snapshot: int | None  # the state after those


NO_MATCH = Match([], 0, None)


@dataclass
class _Entry:
    """An admitted request's dealings with the cache. Positions count tokens."""

    published_pages: int
    restored_from: int | None = None  # a checkpoint, held until the first draw
    wanted: list[int] = field(default_factory=list)  # positions to take checkpoints at
    taken: list[tuple[int, int]] = field(default_factory=list)  # position, unpublished checkpoint
    reply_hash: bytes = b""  # of the reply's latest checkpoint


class PrefixCache:
    """`snapshots` is None for a model without state. `saved_from` is its layout's. A draft layer
    `reads_ahead`: a page then depends on the token after it too, and its key covers that."""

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
        """The middle page, and its key, of each prompt that is being computed. A request that has
        the same should wait: it will find most of that work done."""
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
        """It holds its share of `match.pages`, and `computed` counts their tokens."""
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
        """How many of its next `count` tokens one step may compute. A chunk ends at a checkpoint,
        unless that is its only one and the layers can save it in passing."""
        offsets = [position - request.computed for position in self._entries[request].wanted]
        if len(offsets) == 1 and self._saved_from is not None and offsets[0] >= self._saved_from:
            return count
        return min([count, *offsets])

    def take_snapshot(self, request: Request, end: int, decoding: bool) -> tuple[int | None, int]:
        """The `save` and `save_offset` of a step that ends at this position."""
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
        """Every token that it has so far has its cache, and led to finite logits."""
        entry, size, proven = (
            self._entries[request],
            self._page_size,
            len(request.tokens) - self._ahead,
        )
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
        """Its logits were not finite, so whatever it read is suspect."""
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
