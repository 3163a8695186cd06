"""An HTTP client for a gateway's admin routes: status, metrics, scale and restart."""

import http.client
import json
import socket
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from disagg.common.credentials import checked_key, read_secret
from disagg.common.errors import DisaggError
from disagg.launcher.local_secret import local_port, own_secret_file

DEFAULT_ADDRESS = "127.0.0.1:8000"
TIMEOUT_SECONDS, POLL_SECONDS = 30, 0.25


class _UnixSocketHandler(urllib.request.BaseHandler):
    """Opens `unix:PATH/ROUTE`."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls = tls

    def unix_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        path, _, route = request.full_url.removeprefix("unix:").rpartition("/")
        stream = socket.socket(socket.AF_UNIX)
        stream.settimeout(TIMEOUT_SECONDS)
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
    """A gateway at HOST:PORT, a URL or unix:PATH."""

    def __init__(self, address: str, tls_ca: Path | None) -> None:
        complete = "://" in address or address.startswith("unix:")
        scheme = "" if complete else "https://" if tls_ca else "http://"
        self.url = scheme + address.rstrip("/")
        try:
            self._tls = ssl.create_default_context(cafile=tls_ca) if tls_ca else None
        except OSError as error:
            raise DisaggError(f"--tls-ca {tls_ca}: {error.strerror}") from None

    def trust_only(self, certificate: Path) -> None:
        """Trusts only this certificate, under any name: it has the gateway's public one."""
        self._tls = ssl.create_default_context(cafile=certificate.expanduser())
        self._tls.check_hostname = False
        self._tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN

    def ask(self, route: str, key: str | None, body: dict[str, int] | None = None) -> Any:
        """The JSON answer to a GET, or to a POST if there is a body."""
        return self._call(route, key, body, json.load)

    def metrics(self) -> str:
        return self._call("metrics", None, None, lambda response: response.read().decode())

    def cluster_secret(self, file: Path | None) -> str:
        """The secret in `file`, or else that of this user's own service at this address."""
        if file := file or own_secret_file(self.url):
            return read_secret(file)
        raise DisaggError(
            f"no `disagg serve` of yours is ready on this host at {self.url}: check --address, "
            "or give the --cluster-secret-file that it was started with"
        )

    def follow_change(self, status: dict[str, Any], secret: str) -> Iterator[str]:
        """Yields a line for each change of a worker's state, until the fleet has settled."""
        shown = {worker["id"]: "ready" for worker in status["workers"]}
        while True:
            workers = status["workers"]
            states = dict.fromkeys(shown, "removed") | {w["id"]: w["state"] for w in workers}
            yield from (f"{name}: {now}" for name, now in states.items() if now != shown.get(name))
            for worker in workers:
                if worker["state"] == "failed" and not worker["outdated"]:
                    raise DisaggError(f"{worker['error']} (the controller keeps trying)")
            if status["settled"]:
                break
            time.sleep(POLL_SECONDS)
            shown, status = states, self.ask("status", secret)
        yield "{prefill} prefill and {decode} decode workers are ready".format(**status["wanted"])

    def _call(
        self, route: str, key: str | None, body: dict[str, int] | None, read: Callable[[Any], Any]
    ) -> Any:
        url, data = f"{self.url}/{route}", None if body is None else json.dumps(body).encode()
        proxies = urllib.request.ProxyHandler({} if local_port(url) else None)
        opener = urllib.request.build_opener(
            proxies, urllib.request.HTTPSHandler(context=self._tls), _UnixSocketHandler(self._tls)
        )
        try:
            request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
            if key:
                bearer = f"Bearer {checked_key(key, '--api-key')}"
                request.add_unredirected_header("Authorization", bearer)
            with opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                return read(response)
        except urllib.error.HTTPError as error:
            raise DisaggError(f"{url}: {_error_message(error)}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise DisaggError(f"no gateway answers at {url}: {reason}") from None


def _error_message(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (OSError, ValueError, LookupError, TypeError):
        return f"{error.code} {error.reason}"
