"""The HTTP application: health, status, metrics and admin routes, authentication and errors."""

import asyncio
from collections.abc import Callable

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, Field

from disagg import __version__
from disagg.common.rpc import CallError
from disagg.gateway import tracing
from disagg.gateway.api.authentication import Authentication
from disagg.gateway.api.body import parse_body
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.load_gauges import LoadGauges
from disagg.gateway.api.reading import read_request, refuse
from disagg.gateway.api.restart import start_restart
from disagg.gateway.api.status import Exposition, fleet_status
from disagg.gateway.core import GatewayCore
from disagg.gateway.routing.admission import release
from disagg.v1.controller_pb2 import ScaleRequest

MAX_WORKERS = 1024

_PROMETHEUS_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_PUBLIC_ROUTES = ("/health", "/ready", "/metrics")
_ADMIN_ROUTES = ("/scale", "/restart")


class ScaleBody(BaseModel, strict=True, extra="forbid"):
    """The body of POST /scale. Each default is the role's minimum; an absent role is unchanged."""

    prefill: int = Field(0, ge=0, le=MAX_WORKERS)
    decode: int = Field(1, ge=1, le=MAX_WORKERS)


def http_app(
    core: GatewayCore, auth: Authentication, is_ready: Callable[[], bool]
) -> web.Application:
    exposition, load = Exposition(core), LoadGauges(core)

    async def health(request: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def ready(request: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ready\n")
        return web.Response(status=503, text="not ready\n")

    async def status(request: web.Request) -> web.Response:
        return web.json_response(await fleet_status(core))

    async def version(request: web.Request) -> web.Response:
        return web.json_response({"version": __version__})

    async def metrics(request: web.Request) -> web.Response:
        texts = await asyncio.gather(exposition.text(), load.text())
        return web.Response(body=b"".join(texts), headers=_PROMETHEUS_HEADERS)

    async def scale(request: web.Request) -> web.Response:
        await core.fleet.command("Scale", await read_request(core, request, _scale_request))
        return web.json_response(await fleet_status(core), status=202)

    async def restart(request: web.Request) -> web.Response:
        await start_restart(core, request)
        return web.json_response(await fleet_status(core), status=202)

    @web.middleware
    async def authenticate_and_report(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            auth.browsers.check(request)
            if (answer := auth.browsers.preflight(request)) is not None:
                return answer
            _check_key(request, auth)
            return await handler(request)
        except CallError as error:
            failure = ApiError.of(error)
            release(error)
        except ApiError as error:
            release(failure := error)
        except web.HTTPClientError as error:  # no such route or method
            failure = ApiError(f"{request.method} {request.path}: {error.text}", None, error.status)
        except web.RequestPayloadError:
            failure = ApiError("the body does not match its Content-Encoding or its length")
        headers = {"WWW-Authenticate": "Bearer"} if failure.status == 401 else None
        failure.log(request.path)
        is_anthropic = request.path.startswith("/v1/messages")
        body = failure.anthropic_body() if is_anthropic else failure.body()
        return await refuse(
            request, web.json_response(body, status=failure.status, headers=headers)
        )

    app = web.Application(
        middlewares=[authenticate_and_report], client_max_size=core.admission.max_request_bytes
    )
    if tracing.provider():
        app.middlewares.insert(0, _trace)
    app.on_response_prepare.append(auth.browsers.add_headers)
    app.add_routes(
        web.get(f"/{route.__name__}", route) for route in (health, ready, status, version, metrics)
    )
    app.add_routes(web.post(f"/{route.__name__}", route) for route in (scale, restart))
    return app


@web.middleware
async def _trace(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Gives each POST a span. Probes and scrapes get none."""
    if request.method != "POST" or not (resource := request.match_info.route.resource):
        return await handler(request)
    attributes = {"http.request.method": "POST", "http.route": resource.canonical}
    with tracing.server_span(f"POST {resource.canonical}", request.headers, attributes) as span:
        assert span
        response = await handler(request)
        span.set_attribute("http.response.status_code", response.status)
        if response.status >= 500:
            tracing.set_error(span, str(response.status))
        return response


def _check_key(request: web.Request, auth: Authentication) -> None:
    """Requires the cluster secret on admin routes, and it or an API key on non-public ones."""
    resource = request.match_info.route.resource
    route = resource.canonical if resource else None
    if route in _PUBLIC_ROUTES:
        return
    key_check = auth.cluster.key_check if route in _ADMIN_ROUTES else auth.api
    headers = request.headers  # Anthropic's clients send x-api-key, and may send both
    given = headers.get("Authorization", ""), f"Bearer {headers.get('x-api-key', '')}"
    if not any(key_check.accepts(key) or auth.cluster.key_check.accepts(key) for key in given):
        raise CallError(grpc.StatusCode.UNAUTHENTICATED, key_check.complaint)


def _scale_request(body: bytes) -> ScaleRequest:
    message = 'the body must be a JSON object with "prefill", "decode" or both'
    try:
        if counts := parse_body(ScaleBody, body).model_dump(exclude_unset=True):
            return ScaleRequest(**counts)
    except ApiError as error:
        if field := ScaleBody.model_fields.get(error.param or ""):
            message = f"{error.param} must be a whole number from {field.default} to {MAX_WORKERS}"
    raise ApiError(message)
