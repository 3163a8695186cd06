"""gRPC servers and channels that notice a dead or frozen peer within seconds."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

MAX_MESSAGE_BYTES = 64 << 20
# A worker's initial metadata once it has taken a request; a call that fails without it never ran.
ACCEPTED = "disagg-accepted"

_SHARED = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.keepalive_time_ms": 5000,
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
    "grpc.enable_http_proxy": 0,
}


class CallError(Exception):
    """Ends the call being served with this status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def new_server() -> grpc.aio.Server:
    return grpc.aio.server(options=list(_SERVER.items()))


def listen(server: grpc.aio.Server, host: str, port: int = 0) -> str:
    """Bind, and return the address; port 0 picks a free one."""
    return join_address(host, server.add_insecure_port(join_address(host, port)))


def connect(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=list(_CHANNEL.items()))


class Channels:
    """One lasting channel for each peer."""

    def __init__(self) -> None:
        self._channels: dict[str, grpc.aio.Channel] = {}

    def to(self, address: str) -> grpc.aio.Channel:
        if address not in self._channels:
            self._channels[address] = connect(address)
        return self._channels[address]

    def forget_if_down(self, address: str) -> None:
        """A restarted peer has a new port; the channel to its old one would redial for ever."""
        channel = self._channels.get(address)
        if channel and channel.get_state() != grpc.ChannelConnectivity.READY:
            # Not closed: that would cancel other calls that are about to fail by themselves.
            del self._channels[address]

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1].close()


@asynccontextmanager
async def aborting(context: grpc.aio.ServicerContext) -> AsyncIterator[None]:
    """Turns a CallError into the call's status."""
    try:
        yield
    except CallError as error:
        await context.abort(error.code, str(error))
