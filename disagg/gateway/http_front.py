"""The HTTP routes."""

from collections.abc import Callable

from aiohttp import web

from disagg.gateway.core import Core
from disagg.gateway.reports import fleet_status, metrics_text

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def http_app(core: Core, is_ready: Callable[[], bool]) -> web.Application:
    async def health(request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(request: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ready\n")
        return web.Response(status=503, text="not ready\n")

    async def status(request: web.Request) -> web.Response:
        return web.json_response(await fleet_status(core))

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(
            body=await metrics_text(core), headers={"Content-Type": _PROMETHEUS_TEXT}
        )

    app = web.Application()
    app.add_routes(
        web.get(f"/{route.__name__}", route) for route in (health, ready, status, metrics)
    )
    return app
