"""The scheduler: continuous batching, chunked prefill and preemption. Integers only, no tensors.

A request holds its slot and pages from admission until it is removed or preempted. It shares the
pages that it found in the prefix cache, and writes to none of those. One that is not runnable is
being loaded or transferred, or has its sampling deferred, and is never preempted.

A step may be scheduled before the last one's tokens are known. Those tokens are *pending*.
"""

from bisect import insort_left, insort_right
from collections import deque
from functools import partial
from operator import attrgetter

from disagg.common.metrics import WorkerMetrics
from disagg.engine.plan import MASK_TO_COME, PENDING, Draw, Scoring, Work, draft_room
from disagg.engine.request import Request, Route
from disagg.engine.scheduler.forecast import OutputForecast
from disagg.engine.scheduler.loans import Loan
from disagg.engine.scheduler.lookup import NO_MATCH
from disagg.engine.scheduler.prefix_cache import PrefixCache, Start
from disagg.engine.scheduler.tiers import NO_TIERS, TierSizes
from disagg.kv_cache.moves import Outcome
from disagg.kv_cache.shared_allocator import SharedAllocator

_PRIORITY = attrgetter("priority")
_PREFILL_INTERVAL = 8  # in steps, of short prompts while the KV cache is full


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
        self.passed_over = 0  # of the waiting, those that wait only for another's prefix
        self.metrics, self.forecast = WorkerMetrics(), OutputForecast(recomputes=False)
        self._started: list[Request] = []  # admitted and loaded, but not yet reported
        self._blocked: Request | None = None  # it did not fit, and nothing has been freed since
        self._steps_since_prefill = 0

    def cache_prefixes(
        self,
        snapshots: int | None,
        saved_from: int | None = None,
        reads_ahead: bool = False,
        tiers: TierSizes = NO_TIERS,
    ) -> None:
        self.prefixes = PrefixCache(
            self.pages, self.slots, self._page_size, self._chunk_size, snapshots, saved_from,
            reads_ahead, tiers, self.metrics,
        )  # fmt: skip

    def add(self, request: Request) -> None:
        insort_right(self.waiting, request, key=_PRIORITY)

    def remove(self, request: Request) -> None:
        if request in self.admitted:
            self._evict(request)
            if request.output_length > 1:
                self.forecast.record(request.output_length)
        elif request in self.waiting:
            self.waiting.remove(request)
            if self.prefixes:
                self.prefixes.drop_swap(request)
        request.pending, self._blocked = 0, None

    def finish_move(self, outcome: Outcome) -> None:
        assert self.prefixes
        self.prefixes.tiers.finish(outcome)
        self._blocked = None

    def end_loan(self, loan: Loan) -> None:
        assert self.prefixes
        self.prefixes.loans.end(loan)
        self._blocked = None

    def resume(self, request: Request, computed: int, token: int | None) -> None:
        """Makes an imported request runnable, with KV cache for its first `computed` tokens. With
        none, it is admitted anew, since prefill cannot resume from the pages that it shares."""
        request.route, self._blocked = Route.LOCAL, None
        if not computed:
            self._requeue(request)
        else:
            request.computed, request.runnable = computed, True
            if self.prefixes:
                self.prefixes.publish(request)
        if token is not None:
            request.tokens.append(token)

    def schedule(self) -> tuple[list[Request], dict[Request, Work]]:
        """Returns the requests that are newly admitted and loaded, and the next step."""
        stalled, offloading = self._grow()
        if not offloading:  # or the pages that are being freed for a running request would go
            if self.prefixes and self.prefixes.loans.waiting:
                self.prefixes.loans.admit()
            self._admit()
        admitted, self._started = self._started, []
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
        self._steps_since_prefill += 1
        if not prompts or (plan and self._delays_prefill(prompts)):
            return admitted, plan
        self._steps_since_prefill = 0
        for request, share in _share_chunk(prompts, self._chunk_size).items():
            count = self.prefixes.reach(request, share) if self.prefixes else share
            if not (
                self.prefixes and self.prefixes.awaits_snapshot(request, request.computed + count)
            ):
                plan[request] = self._chunk(request, count)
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

    def _delays_prefill(self, prompts: dict[Request, int]) -> bool:
        """Any prefill makes a step read every expert and leave its graph. While requests queue for
        pages, short prompts therefore wait to share a step, unless one outranks that queue."""
        return (
            self._blocked is not None
            and self._steps_since_prefill < _PREFILL_INTERVAL
            and sum(prompts.values()) < self._chunk_size // 4
            and min(map(_PRIORITY, prompts)) >= self._blocked.priority
        )

    def _grow(self) -> tuple[set[Request], bool]:
        """Allocates pages for the next tokens. Returns the requests that must wait for them, and
        whether any waits for an offload. A preemption's victim has the highest priority value, and
        is the youngest of those."""
        room, size, stalled = draft_room(self._drafts), self._page_size, set()
        promised = 0  # pages that are being offloaded for the stalled
        full = [r for r in self.admitted if len(r.tokens) + r.pending + room > len(r.pages) * size]
        for request in sorted(full, key=_PRIORITY):
            if not self._wants_a_step(request):  # it may just have been preempted
                continue
            while (short := self._pages_short(request)) > self.pages.free - promised:
                victim = max(filter(self._wants_a_step, reversed(self.admitted)), key=_PRIORITY)
                if victim is request:
                    stalled.add(request)
                    break
                self._preempt(victim)
            else:
                if self.pages.reclaim(promised + short):
                    request.pages += self.pages.take(short)
                else:
                    promised += short
                    stalled.add(request)
        return stalled, bool(promised)

    def _admit(self) -> None:
        """Admits in the queue's order, skipping requests whose prefix is on its way."""
        passed_over, in_progress = [], None
        while self.waiting and self.slots.reclaim(1):
            if (request := self.waiting[0]).pending or request is self._blocked:
                break
            if self.prefixes and not request.scoring:
                in_progress = self.prefixes.in_progress() if in_progress is None else in_progress
                if self.prefixes.shares_prefix(request, in_progress):
                    passed_over.append(self.waiting.popleft())
                    continue
            if not self._allocate(request):
                self._blocked = request
                break
            self.waiting.popleft()
            in_progress = None
        self.waiting.extendleft(reversed(passed_over))
        self.passed_over = len(passed_over)

    def _allocate(self, request: Request) -> bool:
        prefixes = self.prefixes
        start = prefixes.start_of(request) if prefixes else Start(NO_MATCH, request.route, 0)
        if start is None:
            return False
        request.computed = start.computed  # a swap resumes at a decode, which needs room for drafts
        total, request.computed = self._pages_short(request), 0
        needed = prefixes.lookup.pages_needed(start.match, total) if prefixes else total
        if not self._leaves_room(request, self.pages.free - needed):
            return False
        pages = prefixes.lookup.claim(start.match, total) if prefixes else self.pages.take(total)
        if pages is None:
            return False
        (request.slot,) = self.slots.take(1)
        request.pages, request.computed, request.restore = pages, start.computed, None
        self.admitted[request] = None
        if prefixes:
            prefixes.admit(request, start, partial(self._start, request, start))
        else:
            self._start(request, start, True)
        return True

    def _leaves_room(self, request: Request, spare: int) -> bool:
        """Whether `spare` pages are enough for this request and the running ones to finish."""
        size, forecast = self._page_size, self.forecast
        if spare < 0 or not self.admitted:
            return spare >= 0
        if spare >= (len(self.admitted) + 1) * -(-forecast.tokens // size):
            return True
        # By priority: it need not leave room for those that it could preempt.
        others = (r for r in self.admitted if r.priority <= request.priority)
        lengths = [(len(r.tokens), forecast.remaining(r)) for r in (request, *others)]
        return spare >= sum((now + more - 1) // size - (now - 1) // size for now, more in lengths)

    def _start(self, request: Request, start: Start, loaded: bool) -> None:
        """Lets an admitted request run, now that its cached prefix is on the device."""
        if request not in self.admitted:
            return
        if not loaded:  # what was damaged is gone, so the next match is shorter
            return self._requeue(request)
        request.route, request.runnable = start.route, start.route is not Route.IMPORT
        if request.preempted_at is None:
            request.cached = start.computed
            if self.prefixes and request.runnable:
                self.prefixes.catalog.count(request, start.match)
        else:
            request.cached = min(request.cached, start.computed)
            self.metrics.recomputed.inc(max(request.preempted_at - start.computed, 0))
        self._started.append(request)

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
        if not request.takes_drafts:
            return 0
        if self.prefixes and self.prefixes.snapshots.capacity:  # so that a step ends each page
            return min(self._drafts, -(request.computed + 1) % self._page_size)
        return self._drafts

    def _wants_a_step(self, request: Request) -> bool:
        return request.runnable and request.output_length + request.pending < request.max_tokens

    def _pages_short(self, request: Request) -> int:
        length = len(request.tokens) + request.pending
        if self._drafts and length > request.prompt_length and request.computed + 1 == length:
            length += draft_room(self._drafts)
        return -(-length // self._page_size) - len(request.pages)

    def _preempt(self, request: Request) -> None:
        """Frees a request's KV cache. What the host tier cannot keep is computed again."""
        if self.prefixes:
            self.prefixes.swap_out(request)
        request.preempted_at = request.computed
        self._requeue(request)
        self.preemptions += 1
        self.metrics.preemptions.inc()

    def _requeue(self, request: Request) -> None:
        self._evict(request)
        insort_left(self.waiting, request, key=_PRIORITY)

    def _evict(self, request: Request) -> None:
        del self.admitted[request]
        self._blocked = None
        if request in self._started:
            self._started.remove(request)
        if self.prefixes:
            self.prefixes.leave(request)
        self.pages.release(request.pages)
        self.slots.release([request.slot])
        request.pages, request.slot, request.computed = [], -1, 0
        request.runnable = request.sampler_primed = request.has_decoded = False


def _draw(request: Request, number: int) -> Draw:
    prime = not request.sampler_primed and request.sampling.penalised
    mask = MASK_TO_COME if request.grammar_state else None
    return Draw(request.sampling, number, request.logprobs, request.tokens if prime else None, mask)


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
