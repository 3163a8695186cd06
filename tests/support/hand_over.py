"""Fleets whose pools start full of NaN, and ways to hold up their hand-overs."""

from functools import partial

import pytest

from tests.oracle.tiny_models import prompt
from tests.support import fleet as fleets

# Past top-k and a chunk, and no multiple of the page or of the indexer's pool.
PROMPT = prompt(71)
TRANSPORTS = pytest.mark.parametrize("transport", ["grpc", "auto"])

# So that every request moves its whole prompt.
local_fleet = partial(fleets.local_fleet, no_prefix_cache=True)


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
