"""The gateway server: starts, drains and stops the gRPC and HTTP listeners."""

import asyncio
import logging
import urllib.parse
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from disagg.common import rpc
from disagg.common.errors import ConfigError
from disagg.common.settings import GatewayConfig
from disagg.gateway.api.authentication import Authentication
from disagg.gateway.api.batch import BatchRunner
from disagg.gateway.api.block_routes import BlockRoutes
from disagg.gateway.api.grpc_server import GrpcServer
from disagg.gateway.api.http_server import http_app
from disagg.gateway.api.listeners import socket_path
from disagg.gateway.api.openai.routes import OpenAiRoutes
from disagg.gateway.api.token_routes import TokenRoutes
from disagg.gateway.core import GatewayCore
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.process import watch_descriptors
from disagg.gateway.routing.controller_watch import hold_models, watch_controller

_http_log = logging.getLogger(__name__)
# aiohttp would quote a malformed request, and with it any key or prompt. Its sender gets a 400.
_MALFORMED = HttpProcessingError, web.RequestPayloadError
_http_log.addFilter(lambda line: not (line.exc_info and isinstance(line.exc_info[1], _MALFORMED)))

# Of a connection with no request. Load balancers close theirs at 60 s, and should be the first to.
IDLE_SECONDS = 75
_BACKLOG = 65535  # the kernel lowers it to net.core.somaxconn
_READ_BUFFER_BYTES = 64 << 10


class Gateway:
    def __init__(
        self, model_info: ModelInfo | None, config: GatewayConfig, auth: Authentication
    ) -> None:
        self.auth, self._config = auth, config
        self.core = GatewayCore(model_info, config, auth.cluster)
        self._grpc = GrpcServer(self.core, auth)
        app = http_app(self.core, auth, self._is_ready)
        self._batches = BatchRunner(self.core)
        app.add_routes(OpenAiRoutes(self.core, self._batches).routes())
        app.add_routes(BlockRoutes(self.core, self._batches).routes())
        app.add_routes(TokenRoutes(self.core).routes())
        app.middlewares.append(self._on_one_model)
        app.on_response_prepare.append(self._name_grpc_address)
        self.grpc_address = ""
        # A client that hangs up cancels its request; one that stops reading cannot delay a stop.
        self._http = web.AppRunner(
            app,
            access_log=None,
            logger=_http_log,
            handler_cancellation=True,
            shutdown_timeout=5,
            keepalive_timeout=IDLE_SECONDS,
            read_bufsize=_READ_BUFFER_BYTES,
        )
        self._draining = False
        self._tasks: list[asyncio.Task[None]] = []
        self._sockets: list[Path] = []
        self.core.metrics.ready.set_function(self._is_ready)

    @property
    def http_url(self) -> str:
        if self._config.http_socket:
            return self.http_address
        return f"{'https' if self.auth.tls else 'http'}://{self.http_address}"

    async def listen(self) -> None:
        await self._grpc.set_ready(False)
        await self._http.setup()
        try:
            self.http_address = await self._listen_for_http()
            self.grpc_address = await self._listen_for_grpc()
        except (OSError, RuntimeError) as error:
            raise ConfigError(f"cannot listen on {self._config.host}: {error}") from None
        self._tasks.append(asyncio.create_task(self._publish_health()))
        self._tasks.append(asyncio.create_task(watch_descriptors()))

    def follow(self, controller: str) -> asyncio.Task[None]:
        """Starts watching a controller. The task ends only on an error."""
        self._tasks.append(asyncio.create_task(hold_models(self.core.fleet)))
        self._tasks.append(asyncio.create_task(watch_controller(self.core, controller)))
        return self._tasks[-1]

    async def drain(self) -> None:
        """Refuses new requests, and gives running ones --drain-seconds to finish."""
        grace = self._config.drain_seconds if self.core.fleet.limits else None
        self._draining = True
        await self._grpc.set_ready(False)
        await asyncio.gather(self._grpc.server.stop(grace), self._batches.drain(grace))

    async def stop(self) -> None:
        if not self._draining:
            await self.drain()
        await asyncio.gather(self._grpc.server.stop(None), self._batches.drain(None))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._http.cleanup()
        await self.core.fleet.close()
        for path in self._sockets:
            path.unlink(missing_ok=True)

    async def _listen_for_http(self) -> str:
        config, tls = self._config, self.auth.tls.context() if self.auth.tls else None
        self.http_sockets: list[tuple[str, int]] = []  # IP addresses and ports
        if config.http_socket:
            path = socket_path(config.http_socket)
            await web.UnixSite(self._http, path, ssl_context=tls, backlog=_BACKLOG).start()
            return self._register_socket(path)
        await web.TCPSite(
            self._http, config.host, config.http_port, ssl_context=tls, backlog=_BACKLOG
        ).start()
        self.http_sockets = [address[:2] for address in self._http.addresses]
        return rpc.join_address(config.host, self.http_sockets[0][1])

    async def _listen_for_grpc(self) -> str:
        if self._config.grpc_socket:
            path = socket_path(self._config.grpc_socket)
            await self._grpc.listener.start_on_socket(path)
            return self._register_socket(path)
        return await self._grpc.listener.start(self._config.host, self._config.grpc_port)

    @web.middleware
    async def _on_one_model(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A request's choices, and the text of their tokens, must all be one model's."""
        with self.core.one_model():
            return await handler(request)

    async def _name_grpc_address(self, request: web.Request, response: web.StreamResponse) -> None:
        """So that every command can be given the HTTP address."""
        if request.path == "/health":
            response.headers[rpc.GRPC_HEADER] = urllib.parse.quote(self.grpc_address, ":/[]")

    def _register_socket(self, path: Path) -> str:
        self._sockets.append(path)
        path.chmod(0o660)  # the application beside a sidecar may share its group, and not its user
        return f"unix:{path}"

    def _is_ready(self) -> bool:
        return self.core.fleet.ready and not self._draining

    async def _publish_health(self) -> None:
        published = False
        while True:
            while published == self._is_ready():
                await self.core.fleet.changed()
            published = not published
            await self._grpc.set_ready(published)
