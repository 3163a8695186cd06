"""Which prefixes this gateway has left on which worker. It is only a guess at their caches: a wrong
one costs time, since each worker looks for itself."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from disagg.common.settings import PAGE_SIZES
from disagg.v1.controller_pb2 import Member
from disagg.v1.worker_pb2 import Job

MAX_PAGES = 300_000  # over all workers; about 50 MB


class PrefixRouter:
    """By address, which a restart changes."""

    def __init__(self) -> None:
        self._pages: dict[str, OrderedDict[int, None]] = {}  # oldest first
        self._page_size = 0
        self._weights = np.random.default_rng().integers(
            1 << 64, size=max(PAGE_SIZES), dtype=np.uint64
        )

    def follow(self, members: Sequence[Member]) -> None:
        caching = [m.endpoint for m in members if m.endpoint.prefix_pages]
        self._pages = {e.address: self._pages.get(e.address, OrderedDict()) for e in caching}
        self._page_size = caching[0].page_size if caching else 0

    def keys_of(self, job: Job) -> list[int]:
        """For each whole page, a random linear hash of the tokens up to its end. A guess needs no
        more, and the workers' SHA-256 would take ten times as long."""
        if not (size := self._page_size):
            return []
        tokens = np.asarray(job.tokens, np.uint64)
        pages = tokens[: len(tokens) // size * size].reshape(-1, size) @ self._weights[:size]
        pages ^= pages >> 32
        pages *= np.arange(1, 2 * len(pages), 2, dtype=np.uint64)  # so that their order counts
        return (pages.cumsum() + hash(job.cache_salt) % (1 << 63)).tolist()

    def cached_tokens(self, member: Member, keys: Sequence[int]) -> int:
        pages = self._pages.get(member.endpoint.address, ())
        return self._page_size * bisect_left(keys, True, key=lambda key: key not in pages)

    def remember(self, member: Member, keys: Sequence[int]) -> None:
        if (pages := self._pages.get(member.endpoint.address)) is None:
            return
        for page in reversed(keys):  # so a prefix outlives what follows it
            pages[page] = None
            pages.move_to_end(page)
        room = min(member.endpoint.prefix_pages, MAX_PAGES // len(self._pages))
        while len(pages) > room:
            pages.popitem(last=False)
