"""Reads and checks API keys, the cluster secret and TLS certificates."""

import contextlib
import hashlib
import re
import secrets
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from disagg.common.errors import ConfigError
from disagg.common.settings import GatewayConfig
from disagg.common.settings_base import flag

# Workers come and go at any address, so a cluster certificate is checked against this name.
CLUSTER_TLS_NAME = "disagg"
SHORTEST_SECRET = 16


class KeyCheck:
    """Bearer-token authentication against a set of keys. With no keys, it accepts everyone."""

    def __init__(self, keys: Iterable[str], complaint: str) -> None:
        # Comparing digests keeps the lookup's timing from leaking a key.
        self._digests = frozenset(map(_digest, keys))
        self.complaint = complaint

    def accepts(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        known = scheme.lower() == "bearer" and _digest(key.strip()) in self._digests
        return known or not self._digests


class TlsFiles(NamedTuple):
    """Paths of TLS files. Each process reads its own, so no private key crosses the network."""

    cert: Path
    key: Path
    ca: Path | None = None  # given: the caller must show a certificate that it signed

    def read(self) -> tuple[bytes, bytes, bytes | None]:
        return _read(self.cert), _read(self.key), _read(self.ca) if self.ca else None

    def context(self, protocol: "ssl._SSLMethod" = ssl.PROTOCOL_TLS_SERVER) -> ssl.SSLContext:
        self.read()  # names a file that is missing, as ssl does not

        def encrypted() -> NoReturn:
            raise ConfigError(f"{self.key} has a passphrase; give a key without one")

        context = ssl.SSLContext(protocol)
        try:
            context.load_cert_chain(self.cert, self.key, encrypted)
        except ssl.SSLError:
            message = f"{self.cert} and {self.key} are not a PEM certificate and its key"
            raise ConfigError(message) from None
        if self.ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self.ca)
            except ssl.SSLError:
                raise ConfigError(f"{self.ca} holds no PEM certificate") from None
        return context


@dataclass(frozen=True)
class ClusterCredentials:
    """The secret, and any mutual TLS, of internal calls."""

    secret: str = field(repr=False, default_factory=lambda: secrets.token_hex(32))
    tls: TlsFiles | None = None

    @classmethod
    def read(cls, config: GatewayConfig) -> "ClusterCredentials":
        tls = tls_files(config, "cluster_tls_cert", "cluster_tls_key", "cluster_tls_ca")
        if tls:
            _check_handshake(tls)
        if config.cluster_secret_file is None:
            return cls(tls=tls)
        return cls(read_secret(Path(config.cluster_secret_file)), tls)

    @property
    def key_check(self) -> KeyCheck:
        return KeyCheck([self.secret], "the cluster secret is missing or wrong")


def read_secret(file: Path) -> str:
    secret, *others = read_keys(file)
    if others or len(secret) < SHORTEST_SECRET:
        raise ConfigError(f"{file} must hold one secret of at least {SHORTEST_SECRET} characters")
    return secret


def read_keys(file: Path) -> list[str]:
    """Reads one key a line, skipping blank lines and lines that start with #."""
    try:
        lines = map(str.strip, _read(file).decode("utf-8-sig").splitlines())
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text: save it as UTF-8") from None
    keys = [
        checked_key(line, f"{file}, line {number}")
        for number, line in enumerate(lines, 1)
        if line and not line.startswith("#")
    ]
    if not keys:
        raise ConfigError(f"{file} holds no key")
    return keys


def checked_key(key: str, source: str) -> str:
    """Strips a key, and checks that an HTTP header can carry it."""
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise ConfigError(f"{source}: a key is one or more printable ASCII characters, no spaces")
    return key


def tls_files(config: GatewayConfig, *settings: str) -> TlsFiles | None:
    paths = [getattr(config, name) for name in settings]
    if all(path is None for path in paths):
        return None
    if not all(paths):
        flags = ", ".join(map(flag, settings))
        raise ConfigError(f"give all of {flags}, or none")
    return TlsFiles(*(Path(path).expanduser().absolute() for path in paths))


def _check_handshake(tls: TlsFiles) -> None:
    """Tries a TLS handshake in memory, since gRPC would silently retry a bad certificate."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    server = tls.context().wrap_bio(there, back, server_side=True)
    client = tls.context(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(back, there, False, CLUSTER_TLS_NAME)
    try:
        for end in (client, server) * 3:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        raise ConfigError(
            f"--cluster-tls-cert must be signed by --cluster-tls-ca, for the DNS name "
            f"{CLUSTER_TLS_NAME!r}, as both server and client: "
            f"{getattr(error, 'verify_message', error.reason)}"
        ) from None


def _read(file: Path) -> bytes:
    try:
        return file.expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
