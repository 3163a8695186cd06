"""The hand-over between real workers, whose pools start full of NaN, with faults in between."""

import asyncio
import threading
from functools import partial
from pathlib import Path

import grpc
import pytest

from disagg.client import RequestError
from disagg.transfer import copier, errors, mapped, receiver, wire
from disagg.worker import prefill
from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_completion_matches, prompt
from tests.support import fleet as fleets
from tests.support.fleet import GREEDY, on_a_loop, until

# Past top-k and a chunk, and no multiple of the page or of the indexer's pool.
PROMPT = prompt(71)
TRANSPORTS = pytest.mark.parametrize("transport", ["grpc", "auto"])

# So that every request moves its whole prompt.
local_fleet = partial(fleets.local_fleet, no_prefix_cache=True)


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


def holding_frames(reached, release):
    """Holds the first read."""

    def tamper(frames):
        if not reached.is_set():
            reached.set()
            release.wait(20)
        return frames

    return tamper


@pytest.fixture
def small_frames(monkeypatch):
    monkeypatch.setattr(wire, "FRAME_BYTES", 700)


@pytest.mark.parametrize("transport", ["grpc", "auto", "cut"])
@on_a_loop
async def test_no_part_is_left_behind(folder, check, device, transport, monkeypatch):
    if transport == "cut":
        monkeypatch.setattr(wire, "FRAME_BYTES", 700)
        monkeypatch.setattr(wire, "STAGING_BYTES", 2100)
    settings = dict(chunk_size=19, device=device.type, decode=dict(cache_tokens=999, max_seqs=5))
    settings["kv_transport"] = transport.replace("cut", "grpc")
    async with local_fleet(folder, **settings) as fleet:
        await asyncio.gather(*(check(fleet, tokens=prompt(n)) for n in (71, 1, 32, 18)))
        layout = fleet.engine("decode").runner.cache.layout
        # CUDA does not let a process map its own memory.
        used = "shm" if (transport, device.type) == ("auto", "cpu") else "grpc"
        assert fleet.moved(used) == (5 + 1 + 2 + 2) * layout.page_bytes + 4 * layout.slot_bytes


@TRANSPORTS
@on_a_loop
async def test_pages_leave_while_later_chunks_are_computed(folder, check, transport):
    async with local_fleet(folder, chunk_size=40, kv_transport=transport) as fleet:
        runner, moving = fleet.engine("prefill").runner, threading.Event()
        run = runner.run
        runner.run = lambda plan, _: run(plan) if not plan[0].cached or moving.wait(20) else 1 / 0
        call = asyncio.create_task(check(fleet))
        two_pages = 2 * runner.cache.layout.page_bytes
        await until(lambda: fleet.moved("grpc") + fleet.moved("shm") == two_pages)
        moving.set()
        await call


@on_a_loop
async def test_the_last_chunk_leaves_layer_by_layer(folder, check, device, monkeypatch):
    monkeypatch.setattr(prefill, "ANNOUNCED_BYTES", 1)
    async with local_fleet(folder, kv_transport="grpc", device=device.type) as fleet:
        runner, moving = fleet.engine("prefill").runner, threading.Event()
        fleet.engine("prefill").overlap = False  # or it would launch every layer first
        *others, last = runner.model.blocks
        runner.model.blocks[-1] = lambda *x: last(*x) if moving.wait(20) else 1 / 0
        call = asyncio.create_task(check(fleet))
        earlier = sum(
            part.unit_bytes * (5 if part.part.paged else 1)
            for part in runner.cache.layout.parts
            for layer in part.layers
            if layer < len(others)
        )
        await until(lambda: fleet.moved("grpc") == earlier)
        moving.set()
        await call


@on_a_loop
async def test_the_first_token_does_not_wait_for_the_cache(folder):
    release = threading.Event()
    async with local_fleet(folder, kv_transport="grpc") as fleet:
        fleet.intercept_frames(lambda frames: release.wait(20) and frames)
        stream = fleet.client.stream(PROMPT, **GREEDY)
        assert len((await anext(stream)).token_ids) == 1 and not fleet.moved("grpc")
        release.set()
        assert [response async for response in stream][-1].finish.usage.completion_tokens == 6


@on_a_loop
async def test_a_slow_receiver_slows_its_own_request_only(folder, check):
    reached, release = threading.Event(), threading.Event()
    async with local_fleet(folder, kv_transport="grpc") as fleet:
        fleet.intercept_frames(holding_frames(reached, release))
        slow = asyncio.create_task(check(fleet))
        await until(reached.is_set)
        await check(fleet, tokens=prompt(50, seed=1))
        assert not slow.done()
        release.set()
        await slow


@on_a_loop
async def test_a_pool_that_cannot_be_mapped_is_read_over_grpc(folder, check, tmp_path):
    """As in another container, where the same numbers name another file."""
    async with local_fleet(folder) as fleet:
        with (tmp_path / "other").open("wb") as other:
            fleet.pool().file.descriptor = other.fileno()
            await check(fleet)
        assert fleet.moved("grpc") and not fleet.moved("shm")


@on_a_loop
async def test_a_dead_sender_is_unmapped(folder, check):
    async with local_fleet(folder) as fleet:
        await check(fleet)
        name = mapped._file_name(fleet.pool())

        def read_only_mappings():
            lines = Path("/proc/self/maps").read_text().splitlines()
            return sum(name in line and " r--s " in line for line in lines)

        assert read_only_mappings() == 1
        await fleet.kill("prefill")
        await until(lambda: not read_only_mappings())


@TRANSPORTS
@on_a_loop
async def test_a_copy_made_after_the_sender_let_go_is_not_used(
    folder, check, transport, monkeypatch
):
    """The receiver freezes. The sender gives up on it, and another request takes the pages."""
    frozen, thaw = threading.Event(), threading.Event()

    async def silent(self, seconds, settled=receiver.Receiver.settled):
        return await settled(self, 60)

    def late(source_copy):
        def copy(self, runs, landing):
            frozen.set()
            thaw.wait(20)
            source_copy(self, runs, landing)

        return copy

    monkeypatch.setattr(receiver.Receiver, "settled", silent)
    for source in (wire.WireSource, mapped.MappedSource):
        monkeypatch.setattr(source, "copy", late(source.copy))
    async with local_fleet(folder, kv_transport=transport) as fleet:
        monkeypatch.setattr(errors, "STALL_SECONDS", 1.0)
        call = asyncio.create_task(check(fleet, transferred=False))
        sender = fleet.engine("prefill")
        await until(lambda: frozen.is_set() and not sender.scheduler.pages.in_use)
        for tensor in sender.runner.cache.tensors:
            tensor.zero_()
        thaw.set()
        await call
        assert fleet.failures("refused") == 1


@on_a_loop
async def test_a_quick_copy_needs_no_word_from_a_sender_that_keeps_its_promise(
    folder, check, monkeypatch
):
    monkeypatch.setattr(prefill, "HELD_SECONDS", 60)
    async with local_fleet(folder) as fleet:
        await fleet.intercept(holding(asyncio.Event(), asyncio.Event()))
        await check(fleet)
        await asyncio.sleep(0.1)
        thread = fleet.workers["prefill"].thread
        (held,) = thread.engine.scheduler.admitted  # though the call has ended
        thread.remove(held)


def invent_a_token(event):
    event.first_token.id ^= 1
    return [event]


def flatter_the_token(event):
    event.first_token.logprobs.logprob = 0
    return [event]


def lose_a_part(event):
    del event.manifest.parts[-1]
    return [event]


def swap_pages(event):
    event.manifest.pages.reverse()
    return [event]


def promise_too_much(event):
    event.ready.pages += 1
    return [event]


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("manifest", lose_a_part),
        ("manifest", swap_pages),
        ("manifest", lambda event: []),
        ("ready", promise_too_much),
        ("first_token", lambda event: None),
        ("first_token", invent_a_token),
        ("first_token", flatter_the_token),
        ("first_token", lambda event: [event, event]),
    ],
)
@on_a_loop
async def test_one_damaged_event_is_retried_and_bans_nothing(
    folder, check, kind, damage, monkeypatch
):
    monkeypatch.setattr(prefill, "HELD_SECONDS", 0)  # so that the call is read to its end
    damaged = False

    async def tamper(events):
        nonlocal damaged
        async for event in events:
            passed = [event]
            if event.HasField(kind) and not damaged:
                damaged, passed = True, damage(event)
            if passed is None:
                return
            for each in passed:
                yield each

    async with local_fleet(folder, chunk_size=40) as fleet:
        fleet.slow_down("prefill")  # or the first token could overtake the news of a chunk
        await fleet.intercept(tamper)
        await check(fleet)
        await check(fleet)
        assert fleet.failures("corrupt") == 1


def flipped(frame):
    return frame[:9] + bytes([frame[9] ^ 1]) + frame[10:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda first, *rest: [flipped(first), *rest],
        lambda *frames: [*frames[:-1], flipped(frames[-1])],
        lambda first, *rest: [first[:-4], *rest],
        lambda first, *rest: rest,
        lambda *frames: frames[:-1],
        lambda *frames: [*frames, frames[-1]],
        lambda first, second, *rest: [first, first, *rest],  # the length is right
    ],
    ids=["first", "last", "short", "first lost", "last lost", "repeated", "standing in"],
)
@on_a_loop
async def test_one_damaged_frame_is_retried_and_bans_nothing(folder, check, small_frames, damage):
    once = threading.Lock()
    async with local_fleet(folder, kv_transport="grpc") as fleet:
        fleet.intercept_frames(lambda frames: damage(*frames) if once.acquire(False) else frames)
        await check(fleet)
        await check(fleet)
        assert fleet.failures("corrupt") == 1


@on_a_loop
async def test_lasting_damage_ends_in_a_local_prefill(folder, check):
    async with local_fleet(folder, kv_transport="grpc") as fleet:
        fleet.intercept_frames(lambda frames: map(flipped, frames))
        await check(fleet, transferred=False)
        assert fleet.failures("corrupt") == 2


@on_a_loop
async def test_cancelling_a_stalled_transfer_frees_both_sides(folder):
    reached, resume = asyncio.Event(), threading.Event()
    async with local_fleet(folder, chunk_size=20) as fleet:
        # The prefill worker stays busy with it, as it would with a long prompt.
        runner = fleet.engine("prefill").runner
        run = runner.run
        runner.run = lambda plan, _: run(plan) if not plan[0].cached or resume.wait(20) else 1 / 0
        await fleet.intercept(holding(reached, asyncio.Event(), at="manifest"))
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
        await fleet.intercept(holding(asyncio.Event(), asyncio.Event(), at="manifest"))
        monkeypatch.setattr(errors, "STALL_SECONDS", 1.0)
        await check(fleet, transferred=False)
        assert fleet.failures("stalled") == 1


@on_a_loop
async def test_a_slow_step_is_not_a_stall(folder, check, monkeypatch):
    async with local_fleet(folder) as fleet:
        monkeypatch.setattr(errors, "STALL_SECONDS", 2.0)
        runner = fleet.engine("prefill").runner
        run = runner.run
        runner.run = lambda plan, _: threading.Event().wait(3) or run(plan)
        await check(fleet)


@on_a_loop
async def test_a_late_frame_cannot_reach_the_next_request(folder, check, monkeypatch):
    reached, release, dropped = threading.Event(), threading.Event(), threading.Event()
    tiny, write = dict(cache_tokens=80, max_seqs=1), copier.Landing.write

    def watched(self, runs, source):
        write(self, runs, source)
        if not self.open:
            dropped.set()

    monkeypatch.setattr(copier.Landing, "write", watched)
    async with local_fleet(folder, decode=tiny, kv_transport="grpc") as fleet:
        fleet.intercept_frames(holding_frames(reached, release))
        first = asyncio.create_task(fleet.client.generate(prompt(70, seed=1), **GREEDY))
        await until(reached.is_set)
        first.cancel()
        runner = fleet.engine("decode").runner
        run = runner.run
        runner.run = lambda plan, _: release.set() or (run(plan) if dropped.wait(20) else 1 / 0)
        await check(fleet)


@TRANSPORTS
@on_a_loop
async def test_pages_are_not_freed_under_a_running_copy(folder, check, transport, monkeypatch):
    copying, finish, scatter = threading.Event(), threading.Event(), copier.Copier.scatter

    def slow_scatter(*arguments):
        copying.set()
        finish.wait(20)
        scatter(*arguments)

    monkeypatch.setattr(copier.Copier, "scatter", slow_scatter)
    tiny = dict(cache_tokens=80, max_seqs=1)
    async with local_fleet(folder, decode=tiny, kv_transport=transport) as fleet:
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
async def test_a_restart_on_the_same_address_mid_transfer(folder, check, role, monkeypatch):
    reached, release = asyncio.Event(), asyncio.Event()

    async def tamper(events):
        async for event in holding(reached, release)(events):
            yield event
            if role == "prefill" and release.is_set() and not restarted:
                return  # what a killed sender had not yet written is lost

    monkeypatch.setattr(prefill, "HELD_SECONDS", 0)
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
