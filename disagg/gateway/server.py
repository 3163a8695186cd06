"""The gateway's listeners, from binding to draining."""

import asyncio
import logging
import socket

from aiohttp import web
from aiohttp.http import HttpProcessingError

from disagg import rpc
from disagg.config import ServeConfig
from disagg.errors import ConfigError
from disagg.gateway.card import ModelCard
from disagg.gateway.core import Core
from disagg.gateway.doors import Doors
from disagg.gateway.grpc_front import GrpcFront
from disagg.gateway.http_front import http_app

_http_log = logging.getLogger(__name__)
# aiohttp would quote a malformed request, and with it any key or prompt. Its sender gets a 400.
_http_log.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
)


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
    def __init__(self, card: ModelCard, config: ServeConfig, doors: Doors) -> None:
        self.core, self.doors, self._config = Core(card, config, doors.cluster), doors, config
        self._grpc = GrpcFront(self.core, doors)
        app = http_app(self.core, doors, self._is_ready)
        self._http = web.AppRunner(app, access_log=None, logger=_http_log)
        self._draining = False
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def http_url(self) -> str:
        return f"{'https' if self.doors.tls else 'http'}://{self.http_address}"

    async def listen(self) -> None:
        host, tls = self._config.host, self.doors.tls.context() if self.doors.tls else None
        await self._grpc.set_ready(False)
        await self._http.setup()
        try:
            await web.TCPSite(self._http, host, self._config.http_port, ssl_context=tls).start()
            self.grpc_address = await self._grpc.listener.start(host, self._config.grpc_port)
        except (OSError, RuntimeError) as error:
            raise ConfigError(f"cannot listen on {host}: {error}") from None
        self.http_port: int = self._http.addresses[0][1]
        self.http_address = rpc.join_address(host, self.http_port)
        self._tasks.append(asyncio.create_task(self._publish_health()))

    def follow(self, controller: str) -> None:
        self._tasks.append(asyncio.create_task(self.core.fleet.follow(controller)))

    async def stop(self) -> None:
        """Refuse new requests, and give running ones a while to finish."""
        self._draining = True
        await self._grpc.set_ready(False)
        await self._grpc.server.stop(self._config.drain_seconds if self.core.fleet.limits else None)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._http.cleanup()
        await self.core.fleet.close()

    def _is_ready(self) -> bool:
        return self.core.fleet.ready and not self._draining

    async def _publish_health(self) -> None:
        published = False
        while True:
            while published == self._is_ready():
                await self.core.fleet.changed()
            published = not published
            await self._grpc.set_ready(published)
