"""gRPC servers and channels, with authentication and keepalives that detect a dead peer."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import grpc

from disagg.common.credentials import CLUSTER_TLS_NAME, ClusterCredentials, KeyCheck, TlsFiles
from disagg.common.logs import fields, request_log

MAX_MESSAGE_BYTES = 64 << 20
# A worker's initial metadata once it has taken a request; a call that fails without it never ran.
ACCEPTED = "disagg-accepted"
GRPC_HEADER = "Disagg-Grpc-Address"  # on a gateway's answer to /health
# Trailing metadata of a status that our code chose. gRPC uses the same codes for a lost connection.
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
    # By default a burst of over 1,000 calls is cancelled in part. Our queues refuse with a cause.
    "grpc.server.max_pending_requests": 1 << 16,
    "grpc.server.max_pending_requests_hard_limit": 1 << 16,
}
_CHANNEL = _SHARED | {
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 5000,  # despite its name, how long a dial may take
    "grpc.dns_min_time_between_resolutions_ms": 1000,  # a new head pod has a new address
    "grpc.client_idle_timeout_ms": 1000 * _IDLE_SECONDS,
    "grpc.enable_http_proxy": 0,
    "grpc.ssl_target_name_override": CLUSTER_TLS_NAME,
}

_BULK = {
    "grpc.use_local_subchannel_pool": 1,  # a socket of its own
    "SingleThreadedUnaryStream": 1,  # or each call starts a thread, which every message crosses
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
    """An asyncio gRPC server. Every service needs a key, except those listed as `public`."""

    def __init__(
        self,
        key_check: KeyCheck,
        tls: TlsFiles | None,
        public: Collection[str] = (),
        options: Mapping[str, int] = {},
    ) -> None:
        self._tls = tls
        self.server = grpc.aio.server(
            interceptors=[_AuthInterceptor(key_check, public)],
            options=list({**_SERVER, **options}.items()),
        )

    @classmethod
    def internal(cls, credentials: ClusterCredentials) -> "Listener":
        return cls(credentials.key_check, credentials.tls)

    async def start(self, host: str, port: int = 0) -> str:
        """Starts serving, and returns the address. Port 0 picks a free one."""
        address = _bind(self.server, self._tls, host, port)
        await self.server.start()
        return address

    async def start_on_socket(self, path: Path) -> None:
        _add_port(self.server, self._tls, f"unix:{quote(str(path))}")
        await self.server.start()


class ThreadedListener:
    """An internal gRPC server for bulk data: one streaming method, with raw bytes as messages.

    Each call has a thread, so the data never crosses the event loop.
    """

    def __init__(
        self,
        credentials: ClusterCredentials,
        method: str,
        handler: Callable[..., Iterator[bytes]],
        threads: int,
    ) -> None:
        def authenticated(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
            if not credentials.key_check.accepts(_authorization(context.invocation_metadata())):
                context.abort(grpc.StatusCode.UNAUTHENTICATED, credentials.key_check.complaint)
            try:
                yield from handler(request)
            except CallError as error:
                context.abort(error.code, str(error))

        _, service, name = method.split("/")
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
        methods = {name: grpc.unary_stream_rpc_method_handler(authenticated)}
        self._tls = credentials.tls
        self._server = grpc.server(
            ThreadPoolExecutor(threads, name.lower()),
            [grpc.method_handlers_generic_handler(service, methods)],
            options=list(_SERVER.items()),
        )

    def start(self, host: str) -> str:
        address = _bind(self._server, self._tls, host, 0)
        self._server.start()
        return address

    async def stop(self) -> None:
        await asyncio.to_thread(self._server.stop(None).wait)


def _bind(server: grpc.Server | grpc.aio.Server, tls: TlsFiles | None, host: str, port: int) -> str:
    return join_address(host, _add_port(server, tls, join_address(host, port)))


def _add_port(server: grpc.Server | grpc.aio.Server, tls: TlsFiles | None, address: str) -> int:
    if tls is None:
        return server.add_insecure_port(address)
    cert, key, ca = tls.read()
    credentials = grpc.ssl_server_credentials([(key, cert)], ca, ca is not None)
    return server.add_secure_port(address, credentials)


def _authorization(metadata: Any) -> str:
    return str(dict(metadata or ()).get("authorization", ""))


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, key_check: KeyCheck, public: Collection[str]) -> None:
        self._key_check, self._public = key_check, tuple(f"/{service}/" for service in public)

    async def intercept_service(
        self, continuation: Any, handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        call = handler_call_details
        authorization = _authorization(call.invocation_metadata)
        if call.method.startswith(self._public) or self._key_check.accepts(authorization):
            return await continuation(call)
        cause = self._key_check.complaint
        request_log.warning("request refused", extra=fields(path=call.method[:300], cause=cause))
        # As a stream it fits every kind of method, and the request is never read.
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: Any, context: grpc.aio.ServicerContext) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._key_check.complaint)


class Channel:
    """A gRPC channel to an internal peer, which adds the cluster secret to every call."""

    def __init__(self, address: str, credentials: ClusterCredentials) -> None:
        self._metadata = _bearer(credentials)
        self._channel: grpc.aio.Channel = _dial(grpc.aio, address, credentials, _CHANNEL)

    @property
    def idle(self) -> bool:
        return self._channel.get_state() == grpc.ChannelConnectivity.IDLE

    async def dial(self, seconds: float) -> Literal["answered", "refused", "silent"]:
        """Probes the peer. Its gRPC threads answer, however busy its Python is."""
        for _ in range(int(10 * seconds)):  # in ticks, so that our own pause does not count
            match self._channel.get_state(try_to_connect=True):
                case grpc.ChannelConnectivity.READY:
                    return "answered"
                case grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                    return "refused"
            await asyncio.sleep(0.1)
        return "silent"

    def _method(self, kind: str, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        method = getattr(self._channel, kind)(*args, **kwargs)
        return functools.partial(method, metadata=self._metadata)

    unary_unary = functools.partialmethod(_method, "unary_unary")
    unary_stream = functools.partialmethod(_method, "unary_stream")
    stream_unary = functools.partialmethod(_method, "stream_unary")
    stream_stream = functools.partialmethod(_method, "stream_stream")

    async def close(self) -> None:
        await self._channel.close()


class Connection:
    """A blocking connection to a ThreadedListener, over its own socket."""

    def __init__(self, address: str, credentials: ClusterCredentials, method: str) -> None:
        channel = _dial(grpc, address, credentials, _CHANNEL | _BULK)
        self.call: Callable[..., Iterator[bytes]]
        self.call = functools.partial(channel.unary_stream(method), metadata=_bearer(credentials))
        self.close = channel.close


def _dial(api: Any, address: str, credentials: ClusterCredentials, options: dict[str, Any]) -> Any:
    """`api` is grpc or grpc.aio."""
    if credentials.tls is None:
        return api.insecure_channel(address, list(options.items()))
    cert, key, ca = credentials.tls.read()
    tls = grpc.ssl_channel_credentials(ca, key, cert)
    return api.secure_channel(address, tls, list(options.items()))


def _bearer(credentials: ClusterCredentials) -> tuple[tuple[str, str]]:
    return (("authorization", f"Bearer {credentials.secret}"),)


class Channels:
    """A cache of channels, one for each peer."""

    def __init__(self, credentials: ClusterCredentials) -> None:
        self._credentials = credentials
        self._channels: dict[str, Channel] = {}
        self._used_at: dict[str, float] = {}

    def to(self, address: str) -> Channel:
        now = self._used_at[address] = time.monotonic()
        if address not in self._channels:
            # A restarted peer has a new port. The channel to its old one closes as it is dropped.
            for old, channel in list(self._channels.items()):
                if channel.idle and now - self._used_at[old] > _IDLE_SECONDS:
                    del self._channels[old], self._used_at[old]
            self._channels[address] = Channel(address, self._credentials)
        return self._channels[address]

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1].close()
