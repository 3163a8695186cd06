"""gRPC servers and channels that check who calls, and notice a dead or frozen peer in seconds."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Any, Literal

import grpc

from disagg.keys import CLUSTER_TLS_NAME, ClusterKeys, Lock, TlsFiles

MAX_MESSAGE_BYTES = 64 << 20
# A worker's initial metadata once it has taken a request; a call that fails without it never ran.
ACCEPTED = "disagg-accepted"
# Trailing metadata of a status that our code chose. gRPC uses the same codes for a broken wire.
_VERDICT = "disagg-verdict"
_LONGEST_DETAILS = 600  # escaped, a longer text could pass gRPC's 8 KiB limit on metadata
_IDLE_SECONDS = 60  # an unused channel then stops dialling a dead peer

# gRPC's own threads answer pings, so a process that is merely busy is never taken for frozen.
_SHARED = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.keepalive_time_ms": 3000,
    "grpc.keepalive_timeout_ms": 5000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.ping_timeout_ms": 5000,
    "grpc.http2.max_pings_without_data": 0,
}
_SERVER = _SHARED | {
    "grpc.http2.min_ping_interval_without_data_ms": 2000,
    "grpc.so_reuseport": 0,  # or a new server would share its port with a frozen one
}
_CHANNEL = _SHARED | {
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 5000,  # despite its name, how long a dial may take
    "grpc.client_idle_timeout_ms": 1000 * _IDLE_SECONDS,
    "grpc.enable_http_proxy": 0,
    "grpc.ssl_target_name_override": CLUSTER_TLS_NAME,
}


class CallError(Exception):
    """Ends the call being served with this status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


@asynccontextmanager
async def aborting(context: grpc.aio.ServicerContext) -> AsyncIterator[None]:
    """Turns a CallError into the call's status."""
    try:
        yield
    except CallError as error:
        await context.abort(error.code, str(error)[:_LONGEST_DETAILS], ((_VERDICT, "1"),))


def verdict_in(error: grpc.aio.AioRpcError) -> CallError | None:
    """The CallError that the peer raised, or None if the call was lost."""
    if _VERDICT not in (error.trailing_metadata() or ()):
        return None
    return CallError(error.code(), error.details() or error.code().name)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Listener:
    """A server on which every service is behind the lock, but for those named as unlocked."""

    def __init__(self, lock: Lock, tls: TlsFiles | None, unlocked: Collection[str] = ()) -> None:
        self._tls = tls
        self.server = grpc.aio.server(
            interceptors=[_Guard(lock, unlocked)], options=list(_SERVER.items())
        )

    @classmethod
    def internal(cls, keys: ClusterKeys) -> "Listener":
        return cls(keys.lock, keys.tls)

    async def start(self, host: str, port: int = 0) -> str:
        """Returns the address; port 0 picks a free one."""
        address = join_address(host, port)
        if self._tls is None:
            port = self.server.add_insecure_port(address)
        else:
            cert, key, ca = self._tls.read()
            credentials = grpc.ssl_server_credentials([(key, cert)], ca, ca is not None)
            port = self.server.add_secure_port(address, credentials)
        await self.server.start()
        return join_address(host, port)


class _Guard(grpc.aio.ServerInterceptor):
    def __init__(self, lock: Lock, unlocked: Collection[str]) -> None:
        self._lock, self._unlocked = lock, tuple(f"/{service}/" for service in unlocked)

    async def intercept_service(
        self, continuation: Any, handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        call = handler_call_details
        authorization = str(dict(call.invocation_metadata or ()).get("authorization", ""))
        if call.method.startswith(self._unlocked) or self._lock.opens_to(authorization):
            return await continuation(call)
        # As a stream it fits every kind of method, and the request is never read.
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: Any, context: grpc.aio.ServicerContext) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._lock.complaint)


class Channel:
    """To an internal peer. Stubs take it for gRPC's own, and each call then carries the secret."""

    def __init__(self, address: str, keys: ClusterKeys) -> None:
        self._metadata = (("authorization", f"Bearer {keys.secret}"),)
        options = list(_CHANNEL.items())
        if keys.tls is None:
            self._channel = grpc.aio.insecure_channel(address, options)
        else:
            cert, key, ca = keys.tls.read()
            credentials = grpc.ssl_channel_credentials(ca, key, cert)
            self._channel = grpc.aio.secure_channel(address, credentials, options)

    @property
    def idle(self) -> bool:
        return self._channel.get_state() == grpc.ChannelConnectivity.IDLE

    async def dial(self, seconds: float) -> Literal["answered", "refused", "silent"]:
        """The peer's gRPC threads answer, however busy its Python is."""
        for _ in range(int(10 * seconds)):  # in ticks, so that our own pause does not count
            match self._channel.get_state(try_to_connect=True):
                case grpc.ChannelConnectivity.READY:
                    return "answered"
                case grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                    return "refused"
            await asyncio.sleep(0.1)
        return "silent"

    def unary_unary(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        method = self._channel.unary_unary(*args, **kwargs)
        return functools.partial(method, metadata=self._metadata)

    def unary_stream(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        method = self._channel.unary_stream(*args, **kwargs)
        return functools.partial(method, metadata=self._metadata)

    async def close(self) -> None:
        await self._channel.close()


class Channels:
    """One lasting channel for each peer."""

    def __init__(self, keys: ClusterKeys) -> None:
        self._keys = keys
        self._channels: dict[str, Channel] = {}
        self._used_at: dict[str, float] = {}

    def to(self, address: str) -> Channel:
        now = self._used_at[address] = time.monotonic()
        if address not in self._channels:
            # A restarted peer has a new port. The channel to its old one closes as it is dropped.
            for old, channel in list(self._channels.items()):
                if channel.idle and now - self._used_at[old] > _IDLE_SECONDS:
                    del self._channels[old], self._used_at[old]
            self._channels[address] = Channel(address, self._keys)
        return self._channels[address]

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1].close()
