"""The commands' calls to a gateway's HTTP routes."""

import http.client
import json
import socket
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from disagg.common.credentials import checked_key
from disagg.common.errors import DisaggError
from disagg.launcher.local_secret import local_port

DEFAULT_ADDRESS = "127.0.0.1:8000"
ANSWER_SECONDS = 30


class _OverSocket(urllib.request.BaseHandler):
    """Opens `unix:PATH/ROUTE`."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls = tls

    def unix_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        path, _, route = request.full_url.removeprefix("unix:").rpartition("/")
        stream = socket.socket(socket.AF_UNIX)
        stream.settimeout(ANSWER_SECONDS)
        stream.connect(path)
        connection = http.client.HTTPConnection("localhost")
        connection.sock = stream
        if self._tls:
            connection.sock = self._tls.wrap_socket(stream, server_hostname="localhost")
        headers = dict(request.header_items(), Connection="close")
        connection.request(request.get_method(), f"/{route}", request.data, headers)
        if (answer := connection.getresponse()).status >= 400:
            raise urllib.error.HTTPError(path, answer.status, answer.reason, answer.headers, answer)
        return answer


class GatewayHttp:
    def __init__(self, address: str, tls_ca: Path | None) -> None:
        complete = "://" in address or address.startswith("unix:")
        scheme = "" if complete else "https://" if tls_ca else "http://"
        self.url = scheme + address.rstrip("/")
        try:
            self._tls = ssl.create_default_context(cafile=tls_ca) if tls_ca else None
        except OSError as error:
            raise DisaggError(f"--tls-ca {tls_ca}: {error.strerror}") from None

    def trust_only(self, certificate: Path) -> None:
        """For this host's own gateway, whose certificate names it as others reach it."""
        self._tls = ssl.create_default_context(cafile=certificate.expanduser())
        self._tls.check_hostname = False
        self._tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN

    def ask(self, route: str, key: str | None, body: dict[str, int] | None = None) -> Any:
        """A GET, or with a body a POST."""
        return self._call(route, key, body, json.load)

    def metrics(self) -> str:
        return self._call("metrics", None, None, lambda response: response.read().decode())

    def _call(
        self, route: str, key: str | None, body: dict[str, int] | None, read: Callable[[Any], Any]
    ) -> Any:
        url, data = f"{self.url}/{route}", None if body is None else json.dumps(body).encode()
        proxies = urllib.request.ProxyHandler({} if local_port(url) else None)
        opener = urllib.request.build_opener(
            proxies, urllib.request.HTTPSHandler(context=self._tls), _OverSocket(self._tls)
        )
        try:
            request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
            if key:
                bearer = f"Bearer {checked_key(key, '--api-key')}"
                request.add_unredirected_header("Authorization", bearer)
            with opener.open(request, timeout=ANSWER_SECONDS) as response:
                return read(response)
        except urllib.error.HTTPError as error:
            raise DisaggError(f"{url}: {_complaint(error)}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise DisaggError(f"no gateway answers at {url}: {reason}") from None


def _complaint(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (OSError, ValueError, LookupError, TypeError):
        return f"{error.code} {error.reason}"
