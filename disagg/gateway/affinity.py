"""Which prefixes this gateway has left on which worker. It is only a guess at their caches: a wrong
one costs time, since each worker looks for itself."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from disagg.prefixes import extend_keys
from disagg.v1.controller_pb2 import Member
from disagg.v1.worker_pb2 import Job

MOST_PAGES = 300_000  # over all workers; about 50 MB


class Affinity:
    """By address, which a restart changes."""

    def __init__(self) -> None:
        self._pages: dict[str, OrderedDict[int, None]] = {}  # oldest first
        self._page_size = 0

    def follow(self, members: Sequence[Member]) -> None:
        caching = [m.endpoint for m in members if m.endpoint.prefix_pages]
        self._pages = {e.address: self._pages.get(e.address, OrderedDict()) for e in caching}
        self._page_size = caching[0].page_size if caching else 0

    def extend(self, keys: list[bytes], job: Job) -> None:
        if self._page_size:
            extend_keys(keys, np.asarray(job.tokens), self._page_size, job.cache_salt)

    def cached_tokens(self, member: Member, keys: Sequence[bytes]) -> int:
        pages = self._pages.get(member.endpoint.address, ())
        return self._page_size * bisect_left(keys, True, key=lambda key: hash(key) not in pages)

    def remember(self, member: Member, keys: Sequence[bytes]) -> None:
        if (pages := self._pages.get(member.endpoint.address)) is None:
            return
        for page in map(hash, reversed(keys)):  # so a prefix outlives what follows it
            pages[page] = None
            pages.move_to_end(page)
        room = min(member.endpoint.prefix_pages, MOST_PAGES // len(self._pages))
        while len(pages) > room:
            pages.popitem(last=False)
