"""The scheduler: continuous batching, chunked prefill and preemption. Integers only, no tensors.

A request holds its slot and pages from admission until it is removed or preempted. It shares the
pages that it found in the prefix cache, and writes to none of those. One that is not runnable is in
a KV transfer or has its sampling deferred, and is never preempted.

A step may be scheduled before the last one's tokens are known. Those tokens are *pending*.
"""

from bisect import insort_left, insort_right
from collections import deque
from operator import attrgetter

from disagg.engine.plan import PENDING, Draw, Scoring, Work, draft_room
from disagg.engine.request import Request, Route
from disagg.engine.scheduler.prefix_cache import NO_MATCH, PrefixCache
from disagg.kv_cache.shared_allocator import SharedAllocator

_PRIORITY = attrgetter("priority")


class Scheduler:
    def __init__(
        self, pages: int, slots: int, page_size: int, chunk_size: int, drafts: int = 0
    ) -> None:
        self._drafts = drafts
        self.pages, self.slots = SharedAllocator(pages), SharedAllocator(slots)
        self.prefixes: PrefixCache | None = None
        self._page_size, self._chunk_size = page_size, chunk_size
        self.waiting: deque[Request] = deque()  # by priority, then arrival
        self.admitted: dict[Request, None] = {}  # oldest first
        self.preemptions = 0

    def cache_prefixes(
        self, snapshots: int | None, saved_from: int | None = None, reads_ahead: bool = False
    ) -> None:
        self.prefixes = PrefixCache(self.pages, self._page_size, snapshots, saved_from, reads_ahead)

    def add(self, request: Request) -> None:
        insort_right(self.waiting, request, key=_PRIORITY)

    def remove(self, request: Request) -> None:
        if request in self.admitted:
            self._evict(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        request.pending = 0

    def resume(self, request: Request, computed: int, token: int | None) -> None:
        """Makes an imported request runnable, with KV cache for its first `computed` tokens. With
        none, it is admitted anew, since prefill cannot resume from the pages that it shares."""
        request.route = Route.LOCAL
        if not computed:
            self._requeue(request)
        else:
            request.computed, request.runnable = computed, True
            if self.prefixes:
                self.prefixes.publish(request)
        if token is not None:
            request.tokens.append(token)

    def schedule(self) -> tuple[list[Request], dict[Request, Work]]:
        """Returns the newly admitted requests, and the next step."""
        stalled = self._grow()
        admitted = self._admit()
        stalled.update(request for request in admitted if self._pages_short(request))
        plan, prompts = {}, {}
        for request in self.admitted:
            length = len(request.tokens) + request.pending
            drawn = length - request.prompt_length
            if not request.runnable or drawn >= request.max_tokens or request in stalled:
                continue
            if drawn and length - request.computed == 1:
                plan[request] = self._decode(request, drawn)
            else:
                prompts[request] = length - request.computed
        shares = _share_chunk(prompts, self._chunk_size)
        if self.prefixes:
            shares = {r: self.prefixes.reach(r, count) for r, count in shares.items()}
        plan.update((r, self._chunk(r, count)) for r, count in shares.items())
        return admitted, plan

    def advance(self, request: Request, work: Work) -> None:
        """Records a scheduled step. The token that it samples is pending."""
        request.computed, request.restore = request.computed + len(work.tokens), None
        request.has_decoded = work.decoding
        if work.draw:
            request.pending += 1
            request.sampler_primed, request.runnable = True, request.route is not Route.EXPORT

    def accept_draft(self, request: Request) -> None:
        """Records an accepted draft token: one more token computed, and one more pending."""
        request.computed += 1
        request.pending += 1

    def receive(self, request: Request, token: int | None) -> None:
        """Appends a pending token. None means that the logits were not finite."""
        if self.prefixes and request in self.admitted:
            (self.prefixes.invalidate if token is None else self.prefixes.publish)(request)
        if token is not None:
            request.tokens.append(token)
            request.pending -= 1

    def _grow(self) -> set[Request]:
        """Allocates pages for the next tokens, and returns the requests that must wait for them.
        A preemption's victim has the highest priority value, and is the youngest of those."""
        room, size, stalled = draft_room(self._drafts), self._page_size, set()
        full = [r for r in self.admitted if len(r.tokens) + r.pending + room > len(r.pages) * size]
        for request in sorted(full, key=_PRIORITY):
            if not self._wants_a_step(request):  # it may just have been preempted
                continue
            while (short := self._pages_short(request)) > self.pages.free:
                victim = max(filter(self._wants_a_step, reversed(self.admitted)), key=_PRIORITY)
                if victim is request:
                    stalled.add(request)
                    break
                self._preempt(victim)
            else:
                request.pages += self.pages.take(short)
        return stalled

    def _admit(self) -> list[Request]:
        """Admits in the queue's order, skipping requests whose prefix is being prefilled."""
        admitted, passed_over, in_progress = [], [], None
        while self.waiting and self.slots.free and not (request := self.waiting[0]).pending:
            if self.prefixes and not request.scoring:
                in_progress = self.prefixes.in_progress() if in_progress is None else in_progress
                if self.prefixes.shares_prefix(request, in_progress):
                    passed_over.append(self.waiting.popleft())
                    continue
            if not self._allocate(request):
                break
            admitted.append(self.waiting.popleft())
            in_progress = None
        self.waiting.extendleft(reversed(passed_over))
        return admitted

    def _allocate(self, request: Request) -> bool:
        match = self.prefixes.match(request) if self.prefixes and not request.scoring else NO_MATCH
        route, enough = request.route, request.local_from
        cached = match.usable * self._page_size
        if route is Route.IMPORT and enough is not None and cached >= enough:
            route = Route.LOCAL
        shared = match.pages if route is Route.IMPORT else match.pages[: match.usable]
        needed = self._pages_short(request) - len(shared)
        if needed + self.pages.count_idle(shared) > self.pages.free:
            return False
        self.pages.hold(shared)
        request.pages = shared + self.pages.take(needed)
        (request.slot,) = self.slots.take(1)
        request.route, request.computed = route, len(shared) * self._page_size
        request.runnable = route is not Route.IMPORT
        request.restore = match.snapshot if request.runnable else None
        self.admitted[request] = None
        if self.prefixes:
            self.prefixes.admit(request, match)
        return True

    def _decode(self, request: Request, number: int) -> Work:
        cached, save = request.computed, None
        # Where a step with drafts ends is not known, so its snapshot is of where it begins.
        end = cached if self._drafts else cached + 1
        if self.prefixes and not (end % self._page_size and request.has_decoded):
            save, _ = self.prefixes.take_snapshot(request, end, decoding=True)
        tokens = (PENDING if request.pending else request.tokens[cached],)
        drafts = self._usable_drafts(request) if self._drafts and request.has_decoded else 0
        return Work(
            tokens, cached, request.pages, request.slot, True, _draw(request, number),
            request.restore, save, 0, None, 0, drafts, not request.has_decoded,
        )  # fmt: skip

    def _chunk(self, request: Request, count: int) -> Work:
        cached, end, save, offset = request.computed, request.computed + count, None, 0
        if self.prefixes:
            save, offset = self.prefixes.take_snapshot(request, end, decoding=False)
        draw = _draw(request, request.output_length) if end == len(request.tokens) else None
        place = request.tokens[cached:end], cached, request.pages, request.slot
        scoring, following = _scoring(request, end), 0 if draw else request.tokens[end]
        return Work(*place, False, draw, request.restore, save, offset, scoring, following)

    def _usable_drafts(self, request: Request) -> int:
        if request.sampling.penalised or request.grammar_state:  # a draw needs the token before it
            return 0
        if self.prefixes and self.prefixes.snapshots.capacity:  # so that a step ends each page
            return min(self._drafts, -(request.computed + 1) % self._page_size)
        return self._drafts

    def _wants_a_step(self, request: Request) -> bool:
        return request.runnable and request.output_length + request.pending < request.max_tokens

    def _pages_short(self, request: Request) -> int:
        length = len(request.tokens) + request.pending
        if self._drafts and request.output_length and request.computed + 1 == length:
            length += draft_room(self._drafts)
        return -(-length // self._page_size) - len(request.pages)

    def _preempt(self, request: Request) -> None:
        """Frees a request's KV cache, which is recomputed when it is admitted again."""
        self._requeue(request)
        self.preemptions += 1

    def _requeue(self, request: Request) -> None:
        self._evict(request)
        insort_left(self.waiting, request, key=_PRIORITY)

    def _evict(self, request: Request) -> None:
        del self.admitted[request]
        if self.prefixes:
            self.prefixes.leave(request)
        self.pages.release(request.pages)
        self.slots.release([request.slot])
        request.pages, request.slot, request.computed = [], -1, 0
        request.runnable = request.sampler_primed = request.has_decoded = False


def _draw(request: Request, number: int) -> Draw:
    prime = not request.sampler_primed and request.sampling.penalised
    return Draw(request.sampling, number, request.logprobs, request.tokens if prime else None)


def _scoring(request: Request, end: int) -> Scoring | None:
    following = request.tokens[request.computed + 1 : end + 1] if request.scoring else ()
    if not following or request.prompt_logprobs is None:
        return None
    return Scoring(following, request.prompt_logprobs.rows(request.computed, end))


def _share_chunk(left: dict[Request, int], budget: int) -> dict[Request, int]:
    """Divides a step's prefill budget. The oldest prompt gets half, so it never starves. The rest
    goes by priority, then to those nearest their end, so that a short prompt does not wait behind
    a long one."""
    shares = dict.fromkeys(left, 0)
    if oldest := next(iter(left), None):
        shares[oldest] = min(left[oldest], -(-budget // 2))
        budget -= shares[oldest]
    for request in sorted(left, key=lambda r: (r.priority, left[r])):
        more = min(left[request] - shares[request], budget)
        shares[request] += more
        budget -= more
    return {request: count for request, count in shares.items() if count}
