"""Runs the GenerateRequests of one HTTP request together, and drains them at shutdown."""

import asyncio
from collections.abc import Iterable, Mapping

from disagg.common.rpc import CallError
from disagg.gateway.api.errors import ApiError
from disagg.gateway.core import GatewayCore
from disagg.gateway.routing.failover import Send
from disagg.v1.inference_pb2 import GenerateRequest, GenerateResponse, Usage

_STOPPING = "the gateway is shutting down"


class BatchRunner:
    def __init__(self, core: GatewayCore) -> None:
        self._core, self._draining = core, False
        self._running: dict[asyncio.Timeout, asyncio.Event] = {}  # each is set when it ends

    async def run(
        self, batch: Iterable[tuple[GenerateRequest, int, Send]], params: Mapping[str, str]
    ) -> list[Usage]:
        """Calls `GatewayCore.generate` with each entry. The first failure cancels the others."""
        if self._draining:
            raise ApiError(_STOPPING, status=503)
        tasks = [asyncio.create_task(self._core.generate(*entry)) for entry in batch]
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._running[deadline] = asyncio.Event()
                return [finish.usage for finish in await asyncio.gather(*tasks)]
        except TimeoutError:
            raise ApiError(_STOPPING, status=503) from None
        except CallError as error:
            raise ApiError.of(error, params) from None
        finally:
            self._running.pop(deadline).set()
            for task in tasks:
                task.cancel()

    async def drain(self, seconds: float | None) -> None:
        """Refuses new requests, and fails those still running after `seconds`."""
        self._draining, now = True, asyncio.get_running_loop().time()
        for deadline in self._running:
            if not deadline.expired():
                deadline.reschedule(now + (seconds or 0))
        for ended in list(self._running.values()):
            await ended.wait()


def merge_responses(responses: list[GenerateResponse]) -> GenerateResponse:
    """Joins a stream's responses into one, for a non-streaming reply."""
    merged = GenerateResponse()
    for response in responses:
        merged.MergeFrom(response)
    merged.text = "".join(response.text for response in responses)
    merged.reasoning = "".join(response.reasoning for response in responses)
    return merged
