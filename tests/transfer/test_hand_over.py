"""The hand-over between real workers, whose pools start full of NaN, with faults in between."""

import asyncio
import threading

import grpc
import pytest

from disagg.client import RequestError
from disagg.transfer import copier, manifest, pull, receiver, sender
from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_completion_matches, prompt
from tests.support.fleet import GREEDY, local_fleet, on_a_loop, until

# Past top-k and a chunk, and no multiple of the page or of the indexer's pool.
PROMPT = prompt(71)


@pytest.fixture
def folder(checkpoint):
    return checkpoint("glm5_next")


@pytest.fixture
def check(folder):
    oracle = tiny_models.load(folder)

    async def generate_and_check(fleet, transferred=True, tokens=PROMPT):
        completion = await fleet.client.generate(tokens, **GREEDY)
        assert len(completion.token_ids) == GREEDY["max_tokens"]
        assert completion.usage.transferred_tokens == len(tokens) * transferred
        assert_completion_matches(oracle, tokens, completion)
        return completion

    return generate_and_check


def holding(reached, release, at="first_token"):
    """Holds the first hand-over just after an event of this kind."""

    async def tamper(events):
        async for event in events:
            yield event
            if event.HasField(at) and not reached.is_set():
                reached.set()
                await release.wait()

    return tamper


@pytest.mark.parametrize("frame_bytes", [1 << 20, 700], ids=["whole", "cut"])
@on_a_loop
async def test_no_part_is_left_behind(folder, check, device, frame_bytes, monkeypatch):
    for module in (manifest, sender, receiver):
        monkeypatch.setattr(module, "FRAME_BYTES", frame_bytes)
    settings = dict(chunk_size=19, device=device.type, decode=dict(cache_tokens=999, max_seqs=5))
    async with local_fleet(folder, **settings) as fleet:
        await asyncio.gather(*(check(fleet, tokens=prompt(n)) for n in (71, 1, 32, 18)))
        layout, registry = (
            fleet.engine("decode").runner.cache.layout,
            fleet.engine("decode").metrics.registry,
        )
        moved = registry.get_sample_value("disagg_kv_transfer_bytes_total", {"transport": "grpc"})
        assert moved == (5 + 1 + 2 + 2) * layout.page_bytes + 4 * layout.slot_bytes


@on_a_loop
async def test_pages_leave_while_later_chunks_are_computed(folder, check):
    frame_seen = threading.Event()

    async def watch(events):
        async for event in events:
            if event.HasField("frame"):
                frame_seen.set()
            yield event

    async with local_fleet(folder, chunk_size=40) as fleet:
        runner = fleet.engine("prefill").runner
        run = runner.run
        runner.run = lambda plan: run(plan) if not plan[0].cached or frame_seen.wait(20) else 1 / 0
        await fleet.intercept(watch)
        await check(fleet)


@on_a_loop
async def test_the_first_token_does_not_wait_for_the_cache(folder):
    reached, release = asyncio.Event(), asyncio.Event()
    async with local_fleet(folder) as fleet:
        await fleet.intercept(holding(reached, release))
        stream = fleet.client.stream(PROMPT, **GREEDY)
        assert len((await anext(stream)).token_ids) == 1
        release.set()
        assert [response async for response in stream][-1].finish.usage.completion_tokens == 6


def flip_a_bit(event):
    event.payload = bytes([event.payload[0] ^ 1]) + event.payload[1:]
    return [event]


def shorten(event):
    event.payload = event.payload[:-4]
    return [event]


def misplace(event):
    event.frame.part = 99
    return [event]


def invent_a_token(event):
    event.first_token.id ^= 1
    return [event]


def flatter_the_token(event):
    event.first_token.logprobs.logprob = 0
    return [event]


def lose_a_part(event):
    del event.manifest.parts[-1]
    return [event]


@pytest.mark.parametrize(
    ("kind", "number", "damage"),
    [
        ("frame", 0, flip_a_bit),
        ("frame", -1, flip_a_bit),
        ("frame", 1, shorten),
        ("frame", 1, misplace),
        ("frame", 0, lambda event: []),
        ("frame", -1, lambda event: []),
        ("frame", 2, lambda event: [event, event]),
        ("manifest", 0, lose_a_part),
        ("manifest", 0, lambda event: []),
        ("first_token", 0, lambda event: []),
        ("first_token", 0, invent_a_token),
        ("first_token", 0, flatter_the_token),
        ("first_token", 0, lambda event: [event, event]),
    ],
)
@on_a_loop
async def test_one_damaged_transfer_is_retried_and_bans_nothing(
    folder, check, kind, number, damage
):
    damaged = False

    async def tamper(call):
        nonlocal damaged
        events = [event async for event in call]
        victim = None if damaged else [e for e in events if e.HasField(kind)][number]
        damaged = True
        for event in events:
            for passed in damage(event) if event is victim else [event]:
                yield passed

    async with local_fleet(folder, chunk_size=40) as fleet:
        await fleet.intercept(tamper)
        await check(fleet)
        await check(fleet)
        assert fleet.failures("corrupt") == 1


@on_a_loop
async def test_a_repeated_frame_cannot_stand_in_for_a_missing_one(folder, check, monkeypatch):
    """Every checksum is right, and so is the number of rows."""
    for module in (manifest, sender, receiver):
        monkeypatch.setattr(module, "FRAME_BYTES", 700)

    async def tamper(call):
        events = [event async for event in call]
        first, second, *_ = (e for e in events if e.HasField("frame") and e.frame.part == 0)
        assert len(first.payload) == len(second.payload)
        for event in events:
            yield first if event is second else event

    async with local_fleet(folder) as fleet:
        await fleet.intercept(tamper)
        await check(fleet, transferred=False)
        assert fleet.failures("corrupt") == 2  # the retry too, so the prompt was computed here


@on_a_loop
async def test_cancelling_a_stalled_transfer_frees_both_sides(folder):
    reached, resume = asyncio.Event(), threading.Event()
    async with local_fleet(folder, chunk_size=20) as fleet:
        # The prefill worker stays busy with it, as it would with a long prompt.
        runner = fleet.engine("prefill").runner
        run = runner.run
        runner.run = lambda plan: run(plan) if not plan[0].cached or resume.wait(20) else 1 / 0
        await fleet.intercept(holding(reached, asyncio.Event(), at="frame"))
        call = asyncio.create_task(fleet.client.generate(PROMPT, **GREEDY))
        await reached.wait()
        assert all(fleet.engine(role).scheduler.pages.in_use == 5 for role in fleet.workers)
        call.cancel()
        await until(lambda: not any(w.thread.open_requests for w in fleet.workers.values()))
        resume.set()
        await until(fleet.idle)


@on_a_loop
async def test_a_silent_sender_is_given_up_on(folder, check, monkeypatch):
    async with local_fleet(folder) as fleet:
        await fleet.intercept(holding(asyncio.Event(), asyncio.Event()))
        monkeypatch.setattr(pull, "STALL_SECONDS", 1.0)
        await check(fleet, transferred=False)
        assert fleet.failures("stalled") == 1


@on_a_loop
async def test_a_slow_step_is_not_a_stall(folder, check, monkeypatch):
    async with local_fleet(folder) as fleet:
        monkeypatch.setattr(pull, "STALL_SECONDS", 2.0)
        runner = fleet.engine("prefill").runner
        run = runner.run
        runner.run = lambda plan: threading.Event().wait(3) or run(plan)
        await check(fleet)


@on_a_loop
async def test_a_late_frame_cannot_reach_the_next_request(folder, check):
    reached, release = asyncio.Event(), asyncio.Event()
    async with local_fleet(folder, decode=dict(cache_tokens=80, max_seqs=1)) as fleet:
        await fleet.intercept(holding(reached, release))
        first = asyncio.create_task(fleet.client.generate(prompt(70, seed=1), **GREEDY))
        await reached.wait()
        first.cancel()
        second = asyncio.create_task(check(fleet))
        await until(
            lambda: any(r.output_length for r in list(fleet.engine("decode").scheduler.admitted))
        )
        release.set()
        await second


@on_a_loop
async def test_pages_are_not_freed_under_a_running_copy(folder, check, monkeypatch):
    copying, finish, checksum = threading.Event(), threading.Event(), copier.checksum

    def slow_checksum(*arguments):
        copying.set()
        finish.wait(20)
        return checksum(*arguments)

    monkeypatch.setattr(copier, "checksum", slow_checksum)
    async with local_fleet(folder, decode=dict(cache_tokens=80, max_seqs=1)) as fleet:
        first = asyncio.create_task(fleet.client.generate(prompt(70, seed=1), **GREEDY))
        await until(copying.is_set)
        first.cancel()
        second = asyncio.create_task(check(fleet))
        scheduler = fleet.engine("decode").scheduler
        await until(lambda: scheduler.waiting)
        await asyncio.sleep(0.3)
        assert [request.prompt_length for request in scheduler.admitted] == [70]
        finish.set()
        await second


@on_a_loop
async def test_a_prompt_too_long_for_the_prefill_worker_is_computed_locally(folder, check):
    async with local_fleet(folder, prefill=dict(cache_tokens=64)) as fleet:
        await check(fleet, transferred=False)
        await check(fleet, tokens=prompt(64))
        assert fleet.failures("refused") == 1


@pytest.mark.parametrize("role", ["prefill", "decode"])
@on_a_loop
async def test_a_restart_on_the_same_address_mid_transfer(folder, check, role):
    reached, release = asyncio.Event(), asyncio.Event()

    async def tamper(events):
        async for event in holding(reached, release)(events):
            yield event
            if role == "prefill" and release.is_set() and not restarted:
                return  # what a killed sender had not yet written is lost

    restarted = False
    async with local_fleet(folder) as fleet:
        await fleet.intercept(tamper)
        call = asyncio.create_task(check(fleet, transferred=role == "decode"))
        await reached.wait()
        port = await fleet.kill(role)
        release.set()
        if role == "decode":
            await until(lambda: not fleet.gateway.core.fleet.ready)
        await fleet.start(role, port=port)
        assert (await call).usage.migrations == (role == "decode")
        restarted = True
        await asyncio.sleep(1.5)  # the longest that a channel waits before dialling again
        await check(fleet)


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("page size is 32 for prefill and 16 for decode", lambda make: dict(page_size=32)),
        ("dtype is bfloat16", lambda make: dict(dtype="bfloat16")),
        ("weights is", lambda make: dict(folder=make("glm5_next", seed=1))),
        ("model config is", lambda make: dict(folder=make("glm5_next", swiglu_limit=2.0))),
    ],
)
@on_a_loop
async def test_mismatched_workers_exchange_nothing(folder, checkpoint, named, change):
    async with local_fleet(folder, prefill=change(checkpoint)) as fleet:
        with pytest.raises(RequestError, match=named) as raised:
            await fleet.client.generate(PROMPT, **GREEDY)
        assert raised.value.code == grpc.StatusCode.FAILED_PRECONDITION
        assert fleet.failures("mismatch") == 1
        assert all(
            t.isnan().all() for w in fleet.workers for t in fleet.engine(w).runner.cache.tensors
        )
