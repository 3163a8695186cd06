"""The gRPC transport: one Prefill.Run call, read into a receiver."""

import asyncio
from collections.abc import Awaitable, Callable

import grpc

from disagg import rpc
from disagg.transfer.errors import TransferError
from disagg.transfer.receiver import Receiver
from disagg.v1.worker_pb2 import FirstToken, PrefillRequest

# Either end gives up on a peer that has moved nothing for this long.
STALL_SECONDS = 30.0


async def pull(
    channel: rpc.Channel,
    request: PrefillRequest,
    receiver: Receiver,
    on_first_token: Callable[[FirstToken], Awaitable[None]],
) -> None:
    """Returns once the first token and the whole cache have arrived."""
    run = channel.unary_stream("/disagg.v1.Prefill/Run", PrefillRequest.SerializeToString)
    call = run(request)
    try:
        while (message := await _read(call)) is not None:
            if (first_token := await receiver.accept(message)) is not None:
                await on_first_token(first_token)
        await receiver.finish()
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
        verdict = rpc.verdict_in(error)
        if verdict is None:
            raise TransferError("unreachable", error.details() or error.code().name) from None
        if verdict.code == grpc.StatusCode.INTERNAL:  # the model's failure, not the hand-over's
            raise verdict from None
        differ = verdict.code == grpc.StatusCode.FAILED_PRECONDITION
        raise TransferError("mismatch" if differ else "refused", str(verdict)) from None
    return message if isinstance(message, bytes) else None
