"""Prefix-aware router: ranks workers by their load and their cached prefix of a prompt."""

import time
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Sequence

import numpy as np

from disagg.common.settings import PAGE_SIZES, Role
from disagg.v1.controller_pb2 import Member
from disagg.v1.worker_pb2 import Job

MAX_PAGES = 300_000  # over all workers; about 50 MB
# The cached tokens that one unit of load is worth. A prefill worker's load is counted in tokens,
# and a decode worker's in requests.
TOKENS_PER_LOAD = {"prefill": 1, "decode": 512}


class PrefixRouter:
    """Estimates each worker's prefix cache from what was sent there. A miss costs only time."""

    def __init__(self) -> None:
        self.load: Counter[str] = Counter()  # this gateway's unfinished work on each worker
        self._picked_at: dict[str, float] = {}
        # Page hashes, oldest first, by worker address, which a restart changes.
        self._pages: dict[str, OrderedDict[int, None]] = {}
        self._page_size = 0
        self._weights = np.random.default_rng().integers(
            1 << 64, size=max(PAGE_SIZES), dtype=np.uint64
        )

    def set_workers(self, members: Sequence[Member]) -> None:
        caching = [m.endpoint for m in members if m.endpoint.prefix_pages]
        self._pages = {e.address: self._pages.get(e.address, OrderedDict()) for e in caching}
        self._page_size = caching[0].page_size if caching else 0

    def rank(self, members: list[Member], role: Role, page_hashes: Sequence[int]) -> list[Member]:
        """Sorts workers for a prompt, best first. Ties are broken round-robin."""

        def cost(member: Member) -> tuple[int, float]:
            load = self.load[member.id] * TOKENS_PER_LOAD[role]
            return load - self.cached_tokens(member, page_hashes), self._picked_at.get(member.id, 0)

        if ranked := sorted(members, key=cost):
            self._picked_at[ranked[0].id] = time.monotonic()
        return ranked

    def page_hashes(self, job: Job) -> list[int]:
        """Hashes the prefix that ends at each full page. A random linear hash is enough for an
        estimate, and the workers' SHA-256 would take ten times as long."""
        if not (size := self._page_size):
            return []
        tokens = np.asarray(job.tokens, np.uint64)
        pages = tokens[: len(tokens) // size * size].reshape(-1, size) @ self._weights[:size]
        pages ^= pages >> 32
        pages *= np.arange(1, 2 * len(pages), 2, dtype=np.uint64)  # makes position matter
        return (pages.cumsum() + hash(job.cache_salt) % (1 << 63)).tolist()

    def cached_tokens(self, member: Member, hashes: Sequence[int]) -> int:
        pages = self._pages.get(member.endpoint.address, ())
        return self._page_size * bisect_left(hashes, True, key=lambda page: page not in pages)

    def remember(self, member: Member, hashes: Sequence[int]) -> None:
        if (pages := self._pages.get(member.endpoint.address)) is None:
            return
        for page in reversed(hashes):  # so that a prefix is evicted after its suffixes
            pages[page] = None
            pages.move_to_end(page)
        room = min(member.endpoint.prefix_pages, MAX_PAGES // len(self._pages))
        while len(pages) > room:
            pages.popitem(last=False)
