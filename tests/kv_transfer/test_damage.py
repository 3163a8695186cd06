"""Messages and frames that are damaged on their way, and workers that do not match."""

import threading

import grpc
import pytest

from disagg.client import RequestError
from disagg.kv_transfer.transports import grpc_transport
from disagg.worker import prefill
from tests.support.fleet import GREEDY, on_a_loop
from tests.support.kv_transfer import PROMPT, local_fleet


@pytest.fixture
def small_frames(monkeypatch):
    monkeypatch.setattr(grpc_transport, "FRAME_BYTES", 700)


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
