"""Prefix-aware router: ranks workers by their load and their cached prefix of a prompt."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType

import numpy as np

from disagg.common import rpc
from disagg.common.page_hashes import LEAST_PEER_PAGES, extend_hashes, page_ids
from disagg.common.settings import Role
from disagg.gateway.routing.prefix_view import Held, PrefixView
from disagg.v1.controller_pb2 import Member
from disagg.v1.worker_pb2 import DecodeRequest, Job

MAX_PAGES = 600_000  # over all workers; about 50 MB. Of larger caches it knows a sample.
# The cached tokens that one unit of load is worth. A prefill worker's load is counted in tokens,
# and a decode worker's in requests.
TOKENS_PER_LOAD = {"prefill": 1, "decode": 512}

Cached = Mapping[str, Held]  # by worker address
NOTHING_CACHED: Cached = MappingProxyType({})
_NOTHING = Held()


class PrefixRouter:
    """Routes by what the workers report of their caches. A mistake costs only time."""

    def __init__(self, channels: rpc.Channels) -> None:
        self.load: Counter[str] = Counter()  # this gateway's unfinished work on each worker
        self._channels, self._page_size, self._ahead = channels, 0, 0
        self._picked_at: dict[str, float] = {}
        # By worker address, which a restart changes.
        self._views: dict[str, PrefixView] = {}
        self._watches: dict[str, asyncio.Task[None]] = {}

    def set_workers(self, members: Sequence[Member]) -> None:
        caching = {m.endpoint.address: m.endpoint for m in members if m.endpoint.prefix_pages}
        for address in self._views.keys() - caching.keys():
            del self._views[address]
            self._watches.pop(address).cancel()
        for address, endpoint in caching.items():
            self._page_size, self._ahead = endpoint.page_size, endpoint.hash_ahead
            if address not in self._views:
                view = self._views[address] = PrefixView(endpoint.has_state)
                watch = view.follow(self._channels, address, MAX_PAGES // len(members))
                self._watches[address] = asyncio.create_task(watch)

    def page_ids(self, job: Job, hashes: list[bytes]) -> list[int]:
        """The ids of a job's full pages. `hashes` has those computed so far, and gets the rest."""
        if not self._views:
            return []
        tokens = np.asarray(job.tokens, np.uint32)
        return page_ids(extend_hashes(hashes, tokens, self._page_size, job.cache_salt, self._ahead))

    def reusable_pages(self, job: Job) -> int:
        """A job's last token is always computed, and so is a prompt that is to be scored."""
        scored = job.HasField("prompt_logprobs") and len(job.tokens) == job.prompt_length
        return 0 if scored or not self._views else (len(job.tokens) - 1) // self._page_size

    def look_up(self, addresses: Iterable[str], ids: Sequence[int]) -> Cached:
        return {a: self._views[a].held(ids) for a in addresses if a in self._views}

    def remember(self, member: Member, ids: Sequence[int]) -> None:
        """Notes pages that a worker has just computed or received."""
        if view := self._views.get(member.endpoint.address):
            view.guess(ids)

    def rank(self, members: list[Member], role: Role, cached: Cached) -> list[Member]:
        """Sorts workers for a prompt, best first. A decode worker with no free slot comes after
        those with one, which can pull its prefix. Ties are broken round-robin."""

        def cost(member: Member) -> tuple[bool, int, float]:
            load, held = self.load[member.id], cached.get(member.endpoint.address, _NOTHING)
            full = role == "decode" and load >= member.endpoint.max_seqs > 0
            # Pages without a snapshot spare a transfer, and show where to take one.
            spared = 0 if full else (held.pages + held.usable) * self._page_size // 2
            return full, load * TOKENS_PER_LOAD[role] - spared, self._picked_at.get(member.id, 0)

        if ranked := sorted(members, key=cost):
            self._picked_at[ranked[0].id] = time.monotonic()
        return ranked

    def add_hints(self, request: DecodeRequest, decoder: str, cached: Cached) -> None:
        """Says what the prefill worker has cached, and which peer has much more than either."""
        here, there = (cached.get(a, _NOTHING).usable for a in (decoder, request.prefill_address))
        request.prefill_cached_tokens = there * self._page_size
        peer = max(cached, key=lambda address: cached[address].usable, default="")
        most = cached.get(peer, _NOTHING).usable
        if most - here >= LEAST_PEER_PAGES:
            request.peer_address = peer
        if request.prefill_address and most - there >= LEAST_PEER_PAGES:
            request.prefill_peer_address = peer
        if request.peer_address or request.prefill_peer_address:
            request.peer_cached_tokens = most * self._page_size
