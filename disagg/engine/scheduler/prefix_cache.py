"""What requests find in the cache, and what they leave there.

Pages alone restore a model without per-request state. One with state can go on only from a
*checkpoint*: a copy of its slot at a page boundary. They are scarce, so they are taken only at a
prompt's last boundary, where it parts from an earlier one, and at a reply's latest boundary.

Nothing is published until a later token has been drawn from finite logits.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.engine.request import Request
from disagg.engine.scheduler.page_hashes import extend_keys
from disagg.kv_cache.shared_allocator import SharedUnits


class Match(NamedTuple):
    pages: list[int]  # every leading page that is cached, short of the last token
    usable: int  # as many of them as computing can go on from
    checkpoint: int | None  # the state after those


NO_MATCH = Match([], 0, None)


@dataclass
class _Tenancy:
    """An admitted request's dealings with the cache. Positions count tokens."""

    published_pages: int
    restored_from: int | None = None  # a checkpoint, held until the first draw
    wanted: list[int] = field(default_factory=list)  # positions to take checkpoints at
    taken: list[tuple[int, int]] = field(default_factory=list)  # position, unpublished checkpoint
    reply_key: bytes = b""  # of the reply's latest checkpoint


class PrefixCache:
    """`checkpoints` is None for a model without state. `saved_from` is its layout's. A draft layer
    `reads_ahead`: a page then depends on the token after it too, and its key covers that."""

    def __init__(
        self,
        pages: SharedUnits,
        page_size: int,
        checkpoints: int | None,
        saved_from: int | None,
        reads_ahead: bool,
    ) -> None:
        self._saved_from, self._ahead = saved_from, int(reads_ahead)
        self._pages, self._page_size, self._stateful = pages, page_size, checkpoints is not None
        self.checkpoints = SharedUnits(checkpoints or 0)
        self._tenants: dict[Request, _Tenancy] = {}

    def match(self, request: Request) -> Match:
        keys = self._keys(request)[: (len(request.tokens) - 1) // self._page_size]
        pages = self._pages.find_run(keys)
        if not self._stateful:
            return Match(pages, len(pages), None)
        for count in range(len(pages), 0, -1):
            if (checkpoint := self.checkpoints.find(keys[count - 1])) is not None:
                return Match(pages, count, checkpoint)
        return Match(pages, 0, None)

    def leaders(self) -> list[tuple[int, bytes]]:
        """The middle page, and its key, of each prompt that is being computed. A request that has
        the same should wait: it will find most of that work done."""
        return [
            (middle, request.keys[middle])
            for request, tenancy in self._tenants.items()
            if request.runnable and len(request.keys) - tenancy.published_pages > 2
            for middle in [(tenancy.published_pages + len(request.keys)) // 2]
        ]

    def follows(self, request: Request, leaders: list[tuple[int, bytes]]) -> bool:
        keys = self._keys(request)
        return any(page < len(keys) and keys[page] == key for page, key in leaders)

    def admit(self, request: Request, match: Match) -> None:
        """It holds its share of `match.pages`, and `computed` counts their tokens."""
        size = self._page_size
        tenancy = self._tenants[request] = _Tenancy(request.computed // size)
        if not request.runnable:  # its state comes from outside
            return
        if match.checkpoint is not None:
            self.checkpoints.hold([match.checkpoint])
            tenancy.restored_from = match.checkpoint
        if self.checkpoints.capacity:
            boundaries = {len(match.pages), (len(request.tokens) - 1) // size}
            tenancy.wanted = sorted(page * size for page in boundaries if page > match.usable)

    def reach(self, request: Request, count: int) -> int:
        """How many of its next `count` tokens one step may compute. A chunk ends at a checkpoint,
        unless that is its only one and the layers can save it in passing."""
        offsets = [position - request.computed for position in self._tenants[request].wanted]
        if len(offsets) == 1 and self._saved_from is not None and offsets[0] >= self._saved_from:
            return count
        return min([count, *offsets])

    def take_checkpoint(self, request: Request, end: int, decoding: bool) -> tuple[int | None, int]:
        """The `save` and `save_offset` of a step that ends at this position."""
        tenancy = self._tenants[request]
        if tenancy.wanted and tenancy.wanted[0] <= end:
            position = tenancy.wanted.pop(0)
        elif decoding and end % self._page_size == 0:
            position = end
        else:
            return None, 0
        if not self.checkpoints.free:
            return None, 0
        (checkpoint,) = self.checkpoints.take(1)
        tenancy.taken.append((position, checkpoint))
        return checkpoint, position - request.computed if position < end else 0

    def publish(self, request: Request) -> None:
        """Every token that it has so far has its cache, and led to finite logits."""
        tenancy, size, proven = (
            self._tenants[request],
            self._page_size,
            len(request.tokens) - self._ahead,
        )
        self._end_restoring(tenancy)
        if proven // size > tenancy.published_pages:
            keys = self._keys(request)
            for page in range(tenancy.published_pages, len(keys)):
                self._pages.publish(keys[page], request.pages[page])
            tenancy.published_pages = len(keys)
        while tenancy.taken and tenancy.taken[0][0] <= proven:
            position, checkpoint = tenancy.taken.pop(0)
            key = request.keys[position // size - 1]
            self.checkpoints.publish(key, checkpoint)
            self.checkpoints.release([checkpoint])
            if position > request.prompt_length:
                self._withdraw_checkpoint(tenancy.reply_key)
                tenancy.reply_key = key

    def condemn(self, request: Request) -> None:
        """Its logits were not finite, so whatever it read is suspect."""
        self._pages.withdraw(request.pages)
        for key in request.keys:
            self._withdraw_checkpoint(key)

    def leave(self, request: Request) -> None:
        tenancy = self._tenants.pop(request)
        self._end_restoring(tenancy)
        self.checkpoints.release([checkpoint for _, checkpoint in tenancy.taken])

    def _keys(self, request: Request) -> list[bytes]:
        return extend_keys(request.keys, request.tokens, self._page_size, request.salt, self._ahead)

    def _end_restoring(self, tenancy: _Tenancy) -> None:
        if tenancy.restored_from is not None:
            self.checkpoints.release([tenancy.restored_from])
            tenancy.restored_from = None

    def _withdraw_checkpoint(self, key: bytes) -> None:
        if (checkpoint := self.checkpoints.find(key)) is not None:
            self.checkpoints.withdraw([checkpoint])
