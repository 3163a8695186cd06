"""The sender's side of a KV transfer's call: its reads, writes and heartbeats."""

import asyncio
from collections.abc import Mapping

import grpc

from disagg.common.rpc import CallError
from disagg.engine.request import Event
from disagg.kv_transfer import errors
from disagg.kv_transfer.fingerprint import differences
from disagg.v1.worker_pb2 import PrefillEvent, PrefillRequest


async def read_request(
    context: grpc.aio.ServicerContext, fingerprint: Mapping[str, str]
) -> PrefillRequest:
    """The call's first message, which must come from a worker with this fingerprint."""
    if (message := await _read(context)) is None:
        raise CallError(grpc.StatusCode.INVALID_ARGUMENT, "the call has no request")
    if different := differences(fingerprint, message.fingerprint):
        raise CallError(grpc.StatusCode.FAILED_PRECONDITION, f"workers differ: {different}")
    return message


async def next_event(inbox: asyncio.Queue[Event], context: grpc.aio.ServicerContext) -> Event:
    """Waits for an event, with heartbeats to the caller: a long queue or step is not a stall."""
    while True:
        try:
            async with asyncio.timeout(errors.STALL_SECONDS / 6):
                return await inbox.get()
        except TimeoutError:
            await write(context, b"")


async def write(context: grpc.aio.ServicerContext, message: bytes | PrefillEvent) -> None:
    """Writes a message. If the caller stops reading, a TimeoutError frees the KV cache."""
    async with asyncio.timeout(errors.STALL_SECONDS):
        await context.write(message)


async def until_closed(context: grpc.aio.ServicerContext) -> None:
    """Returns once the caller has copied everything."""
    while await _read(context) is not None:
        pass


async def _read(context: grpc.aio.ServicerContext) -> PrefillRequest | None:
    """Reads a message, or None once the caller has closed. A silent caller loses the KV cache."""
    try:
        async with asyncio.timeout(errors.STALL_SECONDS):
            message = await context.read()
    except TimeoutError:
        raise CallError(grpc.StatusCode.DEADLINE_EXCEEDED, "the caller fell silent") from None
    return message if isinstance(message, PrefillRequest) else None
