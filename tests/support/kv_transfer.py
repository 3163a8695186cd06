"""Fleets whose pools start full of NaN, and ways to hold up their KV transfers."""

import asyncio
from functools import partial

import pytest

from tests.oracle.tiny_models import prompt
from tests.support import fleet as fleets
from tests.support.fleet import GREEDY, until

# Past top-k and a chunk, and no multiple of the page or of the indexer's pool.
PROMPT = prompt(71)
TRANSPORTS = pytest.mark.parametrize("transport", ["grpc", "auto", "nixl"])

# So that every request moves its whole prompt.
local_fleet = partial(fleets.local_fleet, no_prefix_cache=True)


def holding(reached, release, at="first_token"):
    """Holds the first KV transfer just after an event of this kind."""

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


async def assert_next_request_waits(fleet, check, copying, finish):
    """A request is cancelled under a copy. The worker has room for one."""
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
