"""The commands' calls to a gateway's HTTP routes."""

import http.client
import json
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from disagg.errors import DisaggError
from disagg.keys import checked_key

DEFAULT_ADDRESS = "127.0.0.1:8000"
ANSWER_SECONDS = 30

_THIS_HOST = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


class GatewayHttp:
    def __init__(self, address: str, tls_ca: Path | None) -> None:
        scheme = "" if "://" in address else "https://" if tls_ca else "http://"
        self.url = scheme + address.rstrip("/")
        try:
            self._tls = ssl.create_default_context(cafile=tls_ca) if tls_ca else None
        except OSError as error:
            raise DisaggError(f"--tls-ca {tls_ca}: {error.strerror}") from None

    @property
    def local_port(self) -> int | None:
        """The port, if the address is this host's own."""
        try:
            url = urllib.parse.urlsplit(self.url)
            return url.port if url.hostname in _THIS_HOST else None
        except ValueError:
            return None

    def ask(self, route: str, key: str | None, body: dict[str, int] | None = None) -> Any:
        """A GET, or with a body a POST."""
        return self._call(route, key, body, json.load)

    def metrics(self) -> str:
        return self._call("metrics", None, None, lambda response: response.read().decode())

    def _call(
        self, route: str, key: str | None, body: dict[str, int] | None, read: Callable[[Any], Any]
    ) -> Any:
        url, data = f"{self.url}/{route}", None if body is None else json.dumps(body).encode()
        proxies = urllib.request.ProxyHandler({} if self.local_port else None)
        opener = urllib.request.build_opener(
            proxies, urllib.request.HTTPSHandler(context=self._tls)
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
