"""The gRPC transport: one Prefill.Run call, read into a receiver."""

import asyncio
from collections.abc import Awaitable, Callable

import grpc
from prometheus_client import Counter

from disagg.metrics import TransferFailure
from disagg.rpc import CallError
from disagg.transfer.errors import TransferError
from disagg.transfer.frames import decode_event
from disagg.transfer.receiver import Receiver
from disagg.v1.worker_pb2 import FirstToken, PrefillRequest

# Either end gives up on a peer that has moved nothing for this long.
STALL_SECONDS = 30.0

_REASONS: dict[grpc.StatusCode, TransferFailure] = {
    grpc.StatusCode.FAILED_PRECONDITION: "mismatch",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "refused",
}


async def pull(
    channel: grpc.aio.Channel,
    request: PrefillRequest,
    receiver: Receiver,
    on_first_token: Callable[[FirstToken], Awaitable[None]],
    received_bytes: Counter,
) -> None:
    """Returns once the first token and the whole cache have arrived."""
    run: grpc.aio.UnaryStreamMultiCallable[PrefillRequest, bytes]
    run = channel.unary_stream("/disagg.v1.Prefill/Run", PrefillRequest.SerializeToString)
    call, first_token_seen = run(request), False
    try:
        while (message := await _read(call)) is not None:
            event, payload = decode_event(message)
            match event.WhichOneof("event"):
                case "manifest":
                    receiver.accept_manifest(event.manifest)
                case "frame":
                    await receiver.accept_frame(event.frame, payload)
                    received_bytes.inc(len(payload))
                case "first_token" if not first_token_seen:
                    first_token_seen = True
                    await on_first_token(event.first_token)
                case "failure":
                    raise CallError(grpc.StatusCode.INTERNAL, event.failure)
        await receiver.finish()
        if not first_token_seen:
            raise TransferError("corrupt", "the first token never arrived")
    finally:
        call.cancel()
        await receiver.close()


async def _read(call: grpc.aio.UnaryStreamCall) -> bytes | None:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            message = await call.read()
    except TimeoutError:
        raise TransferError("stalled", f"nothing arrived for {STALL_SECONDS:g} s") from None
    except grpc.aio.AioRpcError as error:
        reason = _REASONS.get(error.code(), "unreachable")
        raise TransferError(reason, error.details() or error.code().name) from None
    return message if isinstance(message, bytes) else None
