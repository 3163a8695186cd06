"""The gateway's listeners, from binding to draining."""

import asyncio
import socket

from aiohttp import web

from disagg import rpc
from disagg.errors import ConfigError
from disagg.gateway.card import ModelCard
from disagg.gateway.core import Core
from disagg.gateway.grpc_front import GrpcFront
from disagg.gateway.http_front import http_app

DRAIN_SECONDS = 30.0


def check_ports(host: str, grpc_port: int, http_port: int) -> None:
    """Fail now, and in one line, rather than after the workers have loaded."""
    if grpc_port == http_port != 0:
        raise ConfigError(f"--grpc-port and --http-port are both {grpc_port}")
    for flag, port in (("--grpc-port", grpc_port), ("--http-port", http_port)):
        try:
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, port))
        except OSError as error:
            address = rpc.join_address(host, port)
            raise ConfigError(f"cannot listen on {address} ({flag}): {error.strerror}") from None


class Gateway:
    def __init__(self, card: ModelCard) -> None:
        self.core = Core(card)
        self._grpc = GrpcFront(self.core)
        self._http = web.AppRunner(http_app(self.core, self._is_ready), access_log=None)
        self._draining = False
        self._tasks: list[asyncio.Task[None]] = []

    async def listen(self, host: str, grpc_port: int, http_port: int) -> None:
        await self._grpc.set_ready(False)
        await self._http.setup()
        try:
            await web.TCPSite(self._http, host, http_port).start()
            self.grpc_address = rpc.listen(self._grpc.server, host, grpc_port)
        except (OSError, RuntimeError) as error:
            raise ConfigError(f"cannot listen on {host}: {error}") from None
        self.http_address = rpc.join_address(host, self._http.addresses[0][1])
        await self._grpc.server.start()
        self._tasks.append(asyncio.create_task(self._publish_health()))

    def follow(self, controller: str) -> None:
        self._tasks.append(asyncio.create_task(self.core.fleet.follow(controller)))

    async def stop(self) -> None:
        """Refuse new requests, and give running ones a while to finish."""
        self._draining = True
        await self._grpc.set_ready(False)
        await self._grpc.server.stop(DRAIN_SECONDS if self.core.fleet.limits else None)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._http.cleanup()
        await self.core.fleet.channels.close()

    def _is_ready(self) -> bool:
        return self.core.fleet.ready and not self._draining

    async def _publish_health(self) -> None:
        published = False
        while True:
            while published == self._is_ready():
                await self.core.fleet.changed()
            published = not published
            await self._grpc.set_ready(published)
