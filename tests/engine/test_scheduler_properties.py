"""Random arrivals, cancellations, transfers and preemptions, with ownership checked at each step.
Most seeds have a prefix cache, and prompts that start as earlier prompts or replies do.

A pretend model keeps real contents in the pages and slots, and draws each token from what it reads
back. A page given to two requests, or a state that outlives its owner, then changes an output.
"""

import random
from collections import Counter
from itertools import zip_longest

import pytest

from disagg.common.page_hashes import extend_hashes
from disagg.engine.plan import PENDING, draft_room
from disagg.engine.request import Request, Route, SamplingParams
from disagg.engine.scheduler import prefix_cache
from disagg.engine.scheduler.loans import Loan
from disagg.engine.scheduler.scheduler import Scheduler
from disagg.engine.scheduler.tiers import NO_TIERS, TierSizes
from disagg.kv_cache.moves import Kind, Outcome

PAGE = 4


@pytest.fixture(autouse=True)
def short_prefills_count_as_long(monkeypatch):
    monkeypatch.setattr(prefix_cache, "LEAST_SAVED_TOKENS", PAGE)


def next_token(history):
    return hash(tuple(history)) % 1000


class World:
    def __init__(self, seed, drafts):
        self.rng = rng = random.Random(seed)
        self.pages, self.slots = rng.randint(3, 14), rng.randint(1, 5)
        self.chunk = rng.choice([1, 5, 64])
        self.drafts, self.room = drafts, self.pages * PAGE - draft_room(drafts)
        self.scheduler = Scheduler(self.pages, self.slots, PAGE, self.chunk, drafts)
        self.stateful, self.histories, self.reused = seed % 8 < 6, [[]], 0
        if seed % 8 >= 2:
            snapshots = rng.choice([0, 1, 4, 30]) if self.stateful else None
            saved_from = rng.choice([None, 1, 3])
            self.scheduler.cache_prefixes(snapshots, saved_from, bool(drafts), self.tier_sizes())
        self.snapshots = {}
        self.rows, self.states, self.penalties = {}, {}, {}
        self.overlap, self.unread, self.latest = seed % 2 and not drafts, {}, {}
        self.live, self.copying, self.finished = [], {}, 0

    def tier_sizes(self):
        return NO_TIERS

    def may_wait(self):
        return False

    def held_for_peers(self):
        return []

    def arrive(self):
        rng, room = self.rng, self.room
        length = rng.randint(1, room // 2)
        earlier = rng.choice(self.histories[-4:])[: rng.choice([length, rng.randrange(room)])]
        tokens = (earlier + [rng.randrange(1000) for _ in range(length)])[:length]
        self.histories.append(tokens)
        request = Request(tokens, length, rng.randint(2, room - length), route=rng.choice([*Route]))
        request.local_from, request.priority = rng.choice([None, 1, 6]), length % 3
        request.sampling = SamplingParams(
            repetition_penalty=rng.choice([1, 2]) if self.drafts else 2
        )
        for _ in range(rng.choice([0, rng.randrange(request.max_tokens - 1)])):  # it has moved here
            tokens.append(next_token(tokens))
        self.scheduler.add(request)
        self.live.append(request)

    def remove(self, request):
        self.scheduler.remove(request)
        self.live.remove(request)
        self.copying.pop(request, None)
        assert not request.pages and request.slot == -1

    def step(self):
        admitted, plan = self.scheduler.schedule()
        self.check_ownership()
        assert sum(len(work.tokens) for work in plan.values() if not work.decoding) <= self.chunk
        assert not plan.keys() & self.copying.keys()
        waits = self.may_wait() or self.copying or self.unread
        assert plan or admitted or waits or not self.live, "deadlock"
        self.copying |= {r: (list(r.pages), r.slot) for r in admitted if r.route is Route.IMPORT}
        drawn, self.reused = {}, self.reused + sum(request.computed for request in admitted)
        for work in plan.values():
            if work.restore is not None:
                self.states[work.slot] = self.snapshots[work.restore]
            if work.save is not None and work.decoding and self.drafts:
                self.snapshots[work.save] = self.states[work.slot]
        for request, work in plan.items():
            if (token := self.compute(work)) is not None:
                drawn[request] = self.latest[work.slot] = token
            self.scheduler.advance(request, work)
        for work in plan.values():
            if work.save is not None and not (work.decoding and self.drafts):
                end = work.cached + work.save_offset if work.save_offset else None
                self.snapshots[work.save] = self.states[work.slot][:end]
        if self.overlap:  # tokens are read a step late, as on a GPU
            drawn, self.unread = self.unread, drawn
        for request, token in drawn.items():
            if not request.pending:
                assert request not in self.live
                continue
            self.scheduler.receive(request, token)
            if self.drafts and plan[request].decoding:
                self.verify(request, plan[request])
            if request.route is Route.EXPORT:
                self.copying[request] = list(request.pages), request.slot
            elif request.output_length == request.max_tokens:
                self.finish(request)

    def verify(self, request, work):
        """Some of its drafts are right, and every row that they may reach is spoiled first."""
        end = work.cached + 1
        self.write_rows(work.pages, end, [None] * draft_room(self.drafts))
        left = request.max_tokens - request.output_length
        for position in range(end, end + min(self.rng.randint(0, work.drafts), left)):
            self.write(work.pages, work.slot, position, request.tokens[-1:])
            self.scheduler.accept_draft(request)
            self.scheduler.receive(request, next_token(request.tokens))

    def compute(self, work):
        tokens = [self.latest[work.slot] if token == PENDING else token for token in work.tokens]
        self.write(work.pages, work.slot, work.cached, tokens)
        if not work.draw:
            return None
        history = self.read(work.pages, work.slot, work.cached + len(work.tokens))
        if not work.draw.sampling.penalised:
            return next_token(history)
        assert not work.drafts
        if work.draw.history is not None:
            self.penalties[work.slot] = list(work.draw.history)
        assert self.penalties[work.slot] == history
        self.penalties[work.slot].append(next_token(history))
        return next_token(history)

    def end_copy(self, request):
        pages, slot = self.copying.pop(request)
        if request.route is Route.EXPORT:
            assert self.read(pages, slot, len(request.tokens) - 1) == request.tokens[:-1]
            return self.finish(request)
        token, whole = next_token(request.tokens), self.rng.random() < 0.7
        content, have = request.tokens if whole else [None] * len(request.tokens), request.computed
        self.states[slot] = content[:have]
        self.write(pages, slot, have, content[have:])
        arrived = token if whole or self.rng.random() < 0.5 else None
        self.scheduler.resume(request, len(request.tokens) * whole, arrived)

    def finish(self, request):
        tokens = request.tokens
        for n in range(request.prompt_length, len(tokens)):
            assert tokens[n] == next_token(tokens[:n])
        self.finished += 1
        self.remove(request)

    def write(self, pages, slot, cached, tokens):
        if self.stateful:
            self.states[slot] = (self.states[slot] if cached else []) + list(tokens)
        self.write_rows(pages, cached, tokens)

    def write_rows(self, pages, cached, tokens, owners=1):
        for position, token in enumerate(tokens, cached):
            assert pages[position // PAGE] not in self.scheduler.pages._key_of
            assert (
                sum(pages[position // PAGE] in r.pages for r in self.scheduler.admitted) == owners
            )
            self.rows[pages[position // PAGE], position % PAGE] = token

    def read(self, pages, slot, length):
        history = [self.rows[pages[n // PAGE], n % PAGE] for n in range(length)]
        assert not self.stateful or history == self.states[slot]
        return history

    def check_ownership(self):
        scheduler = self.scheduler
        assert sorted(map(id, [*scheduler.waiting, *scheduler.admitted])) == sorted(
            map(id, self.live)
        )
        priorities = [request.priority for request in scheduler.waiting]
        assert priorities == sorted(priorities)
        assert not any(request.pages or request.slot >= 0 for request in scheduler.waiting)
        pages = [page for request in scheduler.admitted for page in request.pages]
        slots = [request.slot for request in scheduler.admitted]
        if scheduler.prefixes:
            pages += self.held_for_peers()
            assert Counter(pages) == scheduler.pages._holders
            assert pages or not scheduler.prefixes.snapshots.in_use
            pages = set(pages)
        for held, pool in ((pages, scheduler.pages), (slots, scheduler.slots)):
            assert len(held) == len(set(held)) == pool.in_use == pool.capacity - pool.free
            assert set(held) <= set(range(pool.capacity))
        assert all((r.pages, r.slot) == held for r, held in self.copying.items())


class TieredWorld(World):
    """Its moves run late and in any order, its disk fails now and then, and peers take loans."""

    def __init__(self, seed, drafts):
        self.moves, self.host, self.files, self.loans, self.done = [], {}, {}, {}, Counter()
        super().__init__(seed, drafts)

    def tier_sizes(self):
        host = self.rng.choice([2, 10, 200]), self.rng.choice([1, 50]) * self.stateful
        return TierSizes((1, 1), host, self.rng.choice([0, 8, 500]), (1, 1))

    def may_wait(self):
        self.moves += self.scheduler.prefixes.tiers.take_moves()
        self.scheduler.prefixes.catalog.update()
        return self.moves or self.loans

    def held_for_peers(self):
        return [page for loan in self.loans for page in loan.pages]

    def step(self):
        rng = self.rng
        for move in list(self.moves):
            in_order = {"write", "delete"} & {copy.action for copy in move.copies}
            if rng.random() < 0.4 and (not in_order or move is self.moves[0]):
                self.moves.remove(move)
                failed = [entry for copy in move.copies for entry in self.copy(*copy)]
                self.scheduler.finish_move(Outcome(move.number, failed=failed))
        for loan, (history, answers) in list(self.loans.items()):
            if rng.random() < (0.3 if answers else 0.05):
                self.end_loan(loan, history, answers == [True])
        if self.live and rng.random() < 0.05:
            history, answers = list(rng.choice(self.histories[-6:])), []
            if keys := extend_hashes([], history, PAGE, "", bool(self.drafts)):
                loan = Loan(keys, rng.random() < 0.5, answers.append)
                self.loans[loan] = history[: len(keys) * PAGE], answers
                self.scheduler.prefixes.loans.add(loan)
        super().step()

    def end_loan(self, loan, history, granted):
        if granted and loan.lending:
            assert [t for page in loan.pages for t in self.get(Kind.PAGE, page)] == history
            assert not self.stateful or self.get(Kind.STATE, loan.state.row) == history
        elif granted:
            self.write_rows(loan.pages, 0, history, owners=0)
            if self.stateful:
                self.put(Kind.STATE, loan.state.row, history)
            loan.filled = True
        self.done["lend" if loan.lending else "borrow"] += granted
        self.scheduler.end_loan(loan)
        del self.loans[loan]

    def copy(self, action, kind, device, host, keys):
        self.done[action] += 1
        for row, unit, key in zip_longest(device, host, keys):
            if action == "offload":
                self.host[kind, unit] = self.get(kind, row)
            elif action == "load":
                self.put(kind, row, self.host[kind, unit])
            elif action == "delete":
                self.files.pop((kind, key), None)
            elif self.rng.random() < 0.05 or (action == "read" and (kind, key) not in self.files):
                yield kind, key
            elif action == "write":
                self.files[kind, key] = self.host[kind, unit]
            else:
                self.put(kind, row, self.files[kind, key])

    def get(self, kind, row):
        if kind is Kind.PAGE:
            return [self.rows.get((row, n)) for n in range(PAGE)]
        return self.states[row] if row < self.slots else self.snapshots[row - self.slots]

    def put(self, kind, row, content):
        if kind is Kind.PAGE:
            self.rows |= {(row, n): token for n, token in enumerate(content)}
        elif row < self.slots:
            self.states[row] = content
        else:
            self.snapshots[row - self.slots] = content


def run_traffic(world):
    rng = world.rng
    for tick in range(20_000):
        if tick < 200 and rng.random() < 0.2:
            world.arrive()
        world.step()
        for request in list(world.live):
            if tick < 200 and rng.random() < 0.005:
                world.remove(request)
            elif request in world.copying and rng.random() < 0.3:
                world.end_copy(request)
        world.check_ownership()
        if tick >= 200 and not world.live and not world.may_wait():
            return world
    raise AssertionError("the traffic never ended")


@pytest.mark.parametrize(
    ("first_seed", "drafts"), [(n, max(0, n // 20 - 9)) for n in range(0, 260, 20)]
)
def test_ownership_output_and_progress_under_random_traffic(first_seed, drafts):
    worlds = [run_traffic(World(seed, drafts)) for seed in range(first_seed, first_seed + 20)]
    assert sum(world.scheduler.preemptions for world in worlds) > 20
    assert sum(w.finished for w in worlds) > 200 and sum(w.reused for w in worlds) > 200


@pytest.mark.parametrize("drafts", [0, 2])
def test_the_same_with_tiers_and_peers(drafts):
    done = Counter()
    for seed in (seed for seed in range(48) if seed % 8 >= 2):
        world = run_traffic(TieredWorld(seed, drafts))
        done += world.done + Counter(preempt=world.scheduler.preemptions)
        tiers = world.scheduler.prefixes.tiers
        for pool in (*tiers.device, *tiers.host, world.scheduler.slots):
            assert not pool.in_use and not pool._pins
        assert len(world.files) == tiers.disk.nbytes <= tiers.disk.limit
    assert len(done) == 8 and min(done.values()) > 10, done
