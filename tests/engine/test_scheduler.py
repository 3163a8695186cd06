import random

import pytest

from disagg.engine.request import Request, Route
from disagg.engine.scheduler import Scheduler


def add(scheduler, length, max_tokens=5, route=Route.LOCAL):
    request = Request([0] * length, length, max_tokens, route=route)
    scheduler.add(request)
    return request


def step(scheduler):
    _, plan = scheduler.schedule()
    for request, work in plan.items():
        scheduler.advance(request, work, 1 if work.draw else None)
    return [(len(work.tokens), work.decoding) for work in plan.values()]


def test_decodes_ride_along_with_chunks():
    scheduler = Scheduler(pages=20, slots=4, page_size=4, chunk_size=5)
    add(scheduler, 3), add(scheduler, 9)
    assert step(scheduler) == [(3, False), (2, False)]
    assert step(scheduler) == [(1, True), (5, False)]
    add(scheduler, 1)
    assert step(scheduler) == [(1, True), (2, False), (1, False)]
    assert step(scheduler) == [(1, True)] * 3


def test_cache_in_transfer_is_held_and_never_preempted():
    scheduler = Scheduler(pages=3, slots=4, page_size=4, chunk_size=99)
    add(scheduler, 4)
    exported, imported = (
        add(scheduler, 4, route=Route.EXPORT),
        add(scheduler, 4, route=Route.IMPORT),
    )
    assert step(scheduler) == [(4, False), (4, False)]
    assert step(scheduler) == [] and exported.pages and imported.pages
    scheduler.remove(exported)
    assert step(scheduler) == [(1, True)]


def test_the_youngest_gives_way():
    scheduler = Scheduler(pages=2, slots=4, page_size=4, chunk_size=99)
    older, younger = add(scheduler, 4), add(scheduler, 4)
    step(scheduler)
    assert step(scheduler) == [(1, True)] and list(scheduler.waiting) == [younger]
    scheduler.remove(older)
    assert step(scheduler) == [(5, False)]


@pytest.mark.parametrize("seed", range(20))
def test_ownership_and_progress_under_random_traffic(seed):
    rng = random.Random(seed)
    scheduler = Scheduler(pages=12, slots=4, page_size=4, chunk_size=rng.choice([1, 5, 64]))
    live = []
    for tick in range(5000):
        if tick < 300 and rng.random() < 0.2:
            live.append(
                add(scheduler, rng.randint(1, 24), rng.randint(2, 24), rng.choice([*Route]))
            )
        step(scheduler)
        for request in list(live):
            in_transfer = request.pages and not request.runnable
            if in_transfer and request.route is Route.IMPORT and rng.random() < 0.3:
                scheduler.resume(request, *rng.choice([(len(request.tokens), 1), (0, None)]))
            sent = in_transfer and request.route is Route.EXPORT and rng.random() < 0.3
            cancelled = tick < 300 and rng.random() < 0.005
            if sent or cancelled or request.output_length == request.max_tokens:
                scheduler.remove(request)
                live.remove(request)
        pages = [page for request in live for page in request.pages]
        slots = [request.slot for request in live if request.slot >= 0]
        assert len(pages) == len(set(pages)) == scheduler.pages.in_use == 12 - scheduler.pages.free
        assert len(slots) == len(set(slots)) == scheduler.slots.in_use == len(scheduler.admitted)
    assert not live
