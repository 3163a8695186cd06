"""An HTTP client for a gateway's admin routes: status, metrics, scale and restart."""

import contextlib
import ssl
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from disagg.common.credentials import checked_key, read_secret
from disagg.common.errors import DisaggError
from disagg.common.loopback import local_host
from disagg.common.rpc import GRPC_HEADER, join_address
from disagg.launcher.local_secret import own_secret

DEFAULT_ADDRESS = "127.0.0.1:8000"
POLL_SECONDS = 0.25
GET_SECONDS, POST_SECONDS = 30, 150  # a restart may first download a new model's tokenizer


class GatewayHttp:
    """A gateway at HOST:PORT, a URL or unix:PATH."""

    def __init__(self, address: str, tls_ca: Path | None, tls: bool = False) -> None:
        complete = "://" in address or address.startswith("unix:")
        scheme = "" if complete else "https://" if tls_ca or tls else "http://"
        self.url = scheme + address.rstrip("/")
        if not self.url.startswith("unix:"):
            self.url = self.url.removesuffix("/v1")  # an OpenAI client's base URL
        try:
            self._tls = ssl.create_default_context(cafile=tls_ca) if tls_ca or tls else None
        except OSError as error:
            raise DisaggError(f"--tls-ca {tls_ca}: {error.strerror}") from None

    def trust_only(self, certificate: Path) -> None:
        """Trusts only this certificate, under any name: it has the gateway's public one."""
        self._tls = ssl.create_default_context(cafile=certificate.expanduser())
        self._tls.check_hostname = False
        self._tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN

    def ask(self, route: str, key: str | None, body: dict[str, Any] | None = None) -> Any:
        """The JSON answer to a GET, or to a POST if there is a body."""
        try:
            return self._call(route, key, body).json()
        except ValueError:
            raise DisaggError(f"no gateway answers at {self.url}: the answer is not JSON") from None

    def metrics(self) -> str:
        return self._call("metrics", None, None).text

    def grpc_address(self) -> str:
        """Where the gateway's gRPC listens, as seen from here."""
        told = urllib.parse.unquote(self._call("health", None, None).headers.get(GRPC_HEADER, ""))
        if not told:
            raise DisaggError(f"no gateway answers at {self.url}: it names no gRPC address")
        if self.url.startswith("unix:") or (told.startswith("unix:") and local_host(self.url)):
            return told
        if told.startswith("unix:"):
            raise DisaggError(f"the gateway at {self.url} serves gRPC only on its own host")
        return join_address(httpx.URL(self.url).host, int(told.rpartition(":")[2]))

    def cluster_secret(self, file: Path | None) -> str:
        """The secret in `file`, or else that of this user's own service at this address."""
        if secret := read_secret(file) if file else own_secret(self.url):
            return secret
        raise DisaggError(
            f"no `disagg serve` of yours is ready on this host at {self.url}: check --address, "
            "or give the --cluster-secret-file that it was started with"
        )

    def follow_change(
        self, status: dict[str, Any], secret: str, is_rollout: bool = False
    ) -> Iterator[str]:
        """Yields a line for each change of a worker's state, until the fleet has settled."""
        shown = {worker["id"]: "ready" for worker in status["workers"]}
        loading = status["rollout"]["generation"] if is_rollout else 0
        while True:
            workers = status["workers"]
            states = dict.fromkeys(shown, "removed") | {w["id"]: w["state"] for w in workers}
            yield from (f"{name}: {now}" for name, now in states.items() if now != shown.get(name))
            if loading and _has_switched(loading, status["rollout"]):
                loading = 0
                yield f"new requests go to {status['rollout']['model']}"
            if not loading:
                for worker in workers:
                    if worker["state"] == "failed" and not worker["outdated"]:
                        raise DisaggError(f"{worker['error']} (the controller keeps trying)")
                if status["settled"]:
                    break
            time.sleep(POLL_SECONDS)
            shown, status = states, self.ask("status", secret)
        yield "{prefill} prefill and {decode} decode workers are ready".format(**status["wanted"])

    def _call(self, route: str, key: str | None, body: dict[str, Any] | None) -> httpx.Response:
        url, path = f"{self.url}/{route}", self.url.removeprefix("unix:")
        transport, target = None, url
        if path != self.url:
            transport = httpx.HTTPTransport(self._tls or True, uds=path)
            target = f"{'https' if self._tls else 'http'}://localhost/{route}"
        headers = {"Authorization": f"Bearer {checked_key(key, '--api-key')}"} if key else {}
        tls, proxied = self._tls or ssl.create_default_context(), not local_host(url)
        try:
            with httpx.Client(verify=tls, transport=transport, trust_env=proxied) as client:
                method, seconds = ("GET", GET_SECONDS) if body is None else ("POST", POST_SECONDS)
                answer = client.request(method, target, json=body, headers=headers, timeout=seconds)
        except httpx.RemoteProtocolError:
            message = f"no gateway answers at {url}: give its HTTP address, not its gRPC one"
            raise DisaggError(message) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise DisaggError(f"no gateway answers at {url}: {error}") from None
        if answer.is_success:
            return answer
        with contextlib.suppress(ValueError, LookupError, TypeError):
            raise DisaggError(f"{url}: {answer.json()['error']['message']}")
        raise DisaggError(f"{url}: {answer.status_code} {answer.reason_phrase}")


def _has_switched(generation: int, latest: dict[str, Any] | None) -> bool:
    """Whether a rollout's model is served. Raises if it never will be."""
    if not latest or latest["generation"] < generation:  # from a replica that is behind
        return False
    if latest["generation"] > generation:
        raise DisaggError(f"a change to {latest['model']} has taken this one's place")
    if latest["error"]:
        raise DisaggError(f"{latest['error']} (the old model is still served)")
    return latest["state"] != "loading"
