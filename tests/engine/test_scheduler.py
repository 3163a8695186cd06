import pytest

from disagg.engine.request import Request, Route
from disagg.engine.scheduler.scheduler import Scheduler


def add(scheduler, length, max_tokens=5, **fields):
    request = Request([0] * length, length, max_tokens, **fields)
    scheduler.add(request)
    return request


def step(scheduler):
    _, plan = scheduler.schedule()
    for request, work in plan.items():
        scheduler.advance(request, work)
        if work.draw:
            scheduler.receive(request, 1)
    return [(len(work.tokens), work.decoding) for work in plan.values()]


def test_decodes_ride_along_with_chunks():
    scheduler = Scheduler(pages=20, slots=4, page_size=4, chunk_size=5)
    add(scheduler, 3), add(scheduler, 9)
    assert step(scheduler) == [(3, False), (2, False)]
    assert step(scheduler) == [(1, True), (5, False)]
    add(scheduler, 1)
    assert step(scheduler) == [(1, True), (2, False), (1, False)]
    assert step(scheduler) == [(1, True)] * 3


def test_a_short_prompt_overtakes_a_long_one_but_cannot_starve_it():
    scheduler = Scheduler(pages=99, slots=9, page_size=4, chunk_size=8)
    long = add(scheduler, 24)
    assert step(scheduler) == [(8, False)]
    short = add(scheduler, 3, max_tokens=1)
    assert step(scheduler) == [(5, False), (3, False)] and short.output_length == 1
    for _ in range(3):
        for _ in range(4):
            add(scheduler, 2, max_tokens=1)
        for request in [r for r in scheduler.admitted if r.output_length]:
            scheduler.remove(request)
        step(scheduler)
    assert long.output_length == 1


def test_equal_prompts_go_one_after_the_other():
    scheduler = Scheduler(pages=99, slots=9, page_size=4, chunk_size=8)
    add(scheduler, 16), add(scheduler, 16)
    assert [step(scheduler), step(scheduler)] == [[(8, False)]] * 2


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


def test_priority_orders_the_queue_and_picks_the_victim():
    scheduler = Scheduler(pages=2, slots=2, page_size=4, chunk_size=99)
    background = add(scheduler, 3, priority=1)
    step(scheduler)
    urgent = add(scheduler, 4, priority=-1)
    step(scheduler)
    late, first, second = (add(scheduler, 8, priority=p) for p in (1, 0, 0))
    assert step(scheduler) == [(1, True)] and list(scheduler.admitted) == [urgent]
    assert list(scheduler.waiting) == [first, second, background, late]


def test_priority_comes_before_length_in_a_chunk():
    scheduler = Scheduler(pages=99, slots=9, page_size=4, chunk_size=8)
    add(scheduler, 99)
    step(scheduler)
    short, urgent = add(scheduler, 4), add(scheduler, 40, priority=-1)
    step(scheduler)
    assert (short.computed, urgent.computed) == (0, 4)


@pytest.mark.parametrize(
    ("lengths", "priority", "queued", "waits"),
    [([3, 4], 0, True, 7), ([3, 5], 0, True, 0), ([3, 4], -1, True, 0), ([3, 4], 0, False, 0)],
)
def test_short_prompts_wait_to_share_a_step_only_while_pages_are_short(
    lengths, priority, queued, waits
):
    scheduler = Scheduler(pages=12, slots=9, page_size=4, chunk_size=32)
    add(scheduler, 2, max_tokens=20)
    step(scheduler)
    for length in lengths:
        add(scheduler, length, priority=priority)
    if queued:
        add(scheduler, 40)
    assert [step(scheduler) for _ in range(waits)] == [[(1, True)]] * waits
    assert step(scheduler) == [(1, True), *((length, False) for length in lengths)]


def test_a_short_prompt_never_waits_with_nothing_to_decode():
    scheduler = Scheduler(pages=10, slots=9, page_size=4, chunk_size=32)
    add(scheduler, 2), add(scheduler, 40)
    assert step(scheduler) == [(2, False)]
