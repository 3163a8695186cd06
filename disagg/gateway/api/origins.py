"""Keeps other sites' web pages out, by the Origin and Host headers, and CORS for allowed ones."""

import contextlib
import ipaddress
import socket
from fnmatch import fnmatchcase

from aiohttp import web

from disagg.common.settings import GatewayConfig
from disagg.gateway.api.errors import ApiError


class BrowserPolicy:
    """A browser names the page's Origin in every POST. A page can also read replies to its GETs,
    if its own DNS name is pointed at loopback; then the Host gives it away."""

    def __init__(self, config: GatewayConfig, trusts_loopback: bool) -> None:
        """`trusts_loopback`: it listens there with no key. Elsewhere a gateway has many names."""
        self._origins = {origin.lower().rstrip("/") for origin in config.allowed_origins}
        own = "localhost", "*.localhost", config.host, socket.gethostname()
        self._hosts = [host.lower() for host in (*own, *config.allowed_hosts)]
        self._checks_host = trusts_loopback or bool(config.allowed_hosts)

    def check(self, request: web.Request) -> None:
        if (origin := request.headers.get("Origin")) is not None and not self._allows(origin):
            message = f"requests from the origin {origin[:200]!a} need --allowed-origins"
            raise ApiError(message, status=403)
        host = request.headers.get("Host", "localhost")
        if self._checks_host and not self._is_ours(host):
            raise ApiError(f"requests for the host {host[:200]!a} need --allowed-hosts", status=403)

    def preflight(self, request: web.Request) -> web.Response | None:
        """The answer, if this is a CORS preflight request. Those carry no key."""
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return None
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": request.headers.get(
                "Access-Control-Request-Headers", ""
            ),
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Lets an allowed page read the response, also a stream or an error."""
        if (origin := request.headers.get("Origin")) and self._allows(origin):
            response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})

    def _allows(self, origin: str) -> bool:
        return "*" in self._origins or origin.lower() in self._origins

    def _is_ours(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        with contextlib.suppress(ValueError):  # DNS cannot redirect an address
            return bool(ipaddress.ip_address(name))
        return any(fnmatchcase(name.lower().removesuffix("."), own) for own in self._hosts)
