"""Request failover when workers die unannounced. tests/faults has real processes."""

import asyncio

import grpc
import pytest

from disagg.client import RequestError
from disagg.v1.controller_pb2 import WORKER_STATE_DRAINING
from tests.oracle.tiny_models import prompt
from tests.support.fleet import get, local_fleet, on_a_loop, until
from tests.support.tokenizer import with_tokenizer

Code = grpc.StatusCode
SEEDED = dict(
    prompt=prompt(30),
    seed=4,
    repetition_penalty=1.3,
    frequency_penalty=1,
    max_tokens=60,
    logprobs=2,
)


@pytest.fixture
def folder(checkpoint, tmp_path):
    return with_tokenizer(checkpoint("kimi_linear"), tmp_path)


def output_on(fleet, name):
    requests = list(fleet.engine(name).scheduler.admitted)
    return min((request.output_length for request in requests), default=0)


@on_a_loop
async def test_a_stream_outlives_any_number_of_workers_if_it_progresses_between_them(folder):
    async with local_fleet(folder) as fleet:
        expected = await fleet.client.generate(**SEEDED)
        fleet.hold_after("decode", 10)
        call, name = asyncio.create_task(fleet.client.generate(**SEEDED)), "decode"
        tokens = fleet.gateway.core.metrics.registry.get_sample_value
        for lost in range(1, 6):
            await until(lambda n=lost: tokens("disagg_generated_tokens_total") == 60 + 10 * n)
            await fleet.start(f"decode-{lost}")
            fleet.hold_after(f"decode-{lost}", 10 * lost + 10)
            await fleet.kill(name)
            name = f"decode-{lost}"
        moved = await call
    assert (moved.token_ids, moved.text) == (expected.token_ids, expected.text)
    assert [s.top_ids for s in moved.logprobs] == [s.top_ids for s in expected.logprobs]
    assert (moved.usage.migrations, moved.usage.prompt_tokens) == (5, 30)


@on_a_loop
async def test_a_request_that_crashes_workers_fails_and_its_batch_does_not(folder):
    """No request gets anywhere beside it, so all of them lose three workers."""
    async with local_fleet(folder) as fleet:
        await fleet.kill("prefill")
        expected = await fleet.client.generate(**SEEDED)

        def arm():
            scheduler = fleet.engine("decode").scheduler

            def schedule(real=scheduler.schedule):
                admitted, plan = real()
                return admitted, {} if deaths < 3 or 1 in prompts() else plan

            scheduler.schedule = schedule

        def prompts():
            return [r.prompt_length for r in list(fleet.engine("decode").scheduler.admitted)]

        deaths = 0
        arm()
        crashing = asyncio.create_task(fleet.client.generate([7]))
        others = asyncio.gather(*(fleet.client.generate(**SEEDED) for _ in range(3)))
        while deaths < 4:
            await until(lambda n=deaths: len(prompts()) == 4 if n < 3 else 1 in prompts())
            port = await fleet.kill("decode")
            deaths += 1
            await fleet.start("decode", port=port, prepare=arm)
        with pytest.raises(RequestError, match="lost 4 workers in a row") as raised:
            await crashing
        assert raised.value.code == Code.UNAVAILABLE
        assert [other.token_ids for other in await others] == [expected.token_ids] * 3


@pytest.mark.faults
@on_a_loop
async def test_a_worker_that_is_cut_off_is_skipped_until_it_answers(folder):
    async with local_fleet(folder) as fleet:
        expected = await fleet.client.generate(**SEEDED)
        wire = await fleet.wire_to("decode")
        fleet.hold_after("decode", 10)
        call = asyncio.create_task(fleet.client.generate(**SEEDED))
        await until(lambda: output_on(fleet, "decode") == 10)
        wire.cut()
        await until(lambda: not fleet.gateway.core.fleet.ready)
        assert (await get(fleet, "ready"))[0] == 503
        await fleet.start("decode-1")
        moved = await call
        assert (moved.token_ids, moved.usage.migrations) == (expected.token_ids, 1)
        await until(fleet.idle)  # the far side has noticed too
        assert len(fleet.gateway.core.fleet.pick("decode")) == 1
        wire.mend()
        await until(lambda: len(fleet.gateway.core.fleet.pick("decode")) == 2)


@pytest.mark.faults
@on_a_loop
async def test_a_prefill_worker_that_is_cut_off_gives_way_to_another(folder):
    async with local_fleet(folder, chunk_size=20, no_prefix_cache=True) as fleet:
        expected = await fleet.client.generate(**SEEDED)
        await fleet.start("prefill-1")  # never picked yet, so it is next
        wire = await fleet.wire_to("prefill-1")
        fleet.hold_after("prefill-1", 0)
        call = asyncio.create_task(fleet.client.generate(**SEEDED))
        await until(lambda: fleet.engine("prefill-1").scheduler.admitted)
        wire.cut()
        done = await call
        assert (done.token_ids, done.usage.transferred_tokens) == (expected.token_ids, 30)
        assert fleet.failures("unreachable") == 1


@on_a_loop
async def test_with_no_decode_worker_the_wait_and_the_queue_are_bounded(folder):
    async with local_fleet(folder, worker_wait_seconds=3, max_queue=2) as fleet:
        await fleet.kill("decode")
        calls = [fleet.client.generate([1], max_tokens=1) for _ in range(5)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert (
            sorted(e.code.name for e in errors) == ["RESOURCE_EXHAUSTED"] * 3 + ["UNAVAILABLE"] * 2
        )
        assert any("within 3 s (--worker-wait-seconds)" in error.message for error in errors)


@on_a_loop
async def test_a_full_queue_does_not_refuse_a_request_that_has_moved(folder):
    async with local_fleet(folder, max_seqs=1, max_queue=0) as fleet:
        expected = await fleet.client.generate(**SEEDED)
        fleet.hold_after("decode", 10)
        moving = asyncio.create_task(fleet.client.generate(**SEEDED))
        await until(lambda: output_on(fleet, "decode") == 10)
        await fleet.start("decode-1")
        fleet.hold_after("decode-1", 61)
        occupant = fleet.client.stream([1], max_tokens=99)
        await anext(occupant)
        await fleet.kill("decode")
        await until(lambda: fleet.engine("decode-1").scheduler.waiting)
        await occupant.aclose()
        assert (await moving).token_ids == expected.token_ids


@on_a_loop
async def test_a_drain_lets_requests_finish_and_sends_new_ones_elsewhere(folder):
    async with local_fleet(folder) as fleet:
        await fleet.start("decode-1")
        fleet.slow_down("decode")
        running = asyncio.create_task(fleet.client.generate(**SEEDED))
        await until(lambda: output_on(fleet, "decode"))
        draining = asyncio.create_task(fleet.workers["decode"].drain(200))
        late = await asyncio.gather(*(fleet.client.generate(**SEEDED) for _ in range(3)))
        await draining
        done = [await running, *late]
        assert all((c.token_ids, c.usage.migrations) == (done[0].token_ids, 0) for c in done)


@on_a_loop
async def test_moving_off_draining_workers_is_not_held_against_a_request(folder):
    async with local_fleet(folder) as fleet:
        fleet.hold_after("decode", 1)
        call, name = asyncio.create_task(fleet.client.generate(**SEEDED)), "decode"
        for number in range(1, 6):
            await until(lambda name=name: output_on(fleet, name))
            await fleet.start(f"decode-{number}")
            fleet.hold_after(f"decode-{number}", 1 if number < 5 else 99)
            fleet.members[name].state = WORKER_STATE_DRAINING
            fleet.announce()
            await fleet.workers[name].drain(0.05)
            name = f"decode-{number}"
        assert (await call).usage.migrations == 5
