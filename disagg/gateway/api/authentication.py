"""API-key authentication and TLS for the gateway's servers."""

import ipaddress
import logging
import os
import socket
from pathlib import Path
from typing import NamedTuple

from disagg.common import credentials
from disagg.common.credentials import ClusterCredentials, KeyCheck, TlsFiles
from disagg.common.errors import ConfigError
from disagg.common.settings import API_KEY_VARIABLE, GatewayConfig
from disagg.gateway.api.origins import BrowserPolicy

log = logging.getLogger(__name__)


class Authentication(NamedTuple):
    api: KeyCheck
    tls: TlsFiles | None
    cluster: ClusterCredentials
    browsers: BrowserPolicy

    @classmethod
    def read(cls, config: GatewayConfig) -> "Authentication":
        keys = [credentials.checked_key(key, "--api-key") for key in config.api_key]
        if config.api_key_file is not None:
            keys += credentials.read_keys(Path(config.api_key_file))
        is_blank = not os.environ.get(API_KEY_VARIABLE, "unset").strip()
        if is_blank and not (keys or config.allow_unauthenticated):
            raise ConfigError(
                f"{API_KEY_VARIABLE} is empty: give it a key, or unset it to ask for none"
            )
        if tls := credentials.tls_files(config, "tls_cert", "tls_key"):
            tls.context()
        is_local = bool(config.grpc_socket and config.http_socket) or _is_loopback(config.host)
        if not is_local:
            if not keys and not config.allow_unauthenticated:
                raise ConfigError(
                    f"--host {config.host} lets other machines in: give --api-key or "
                    "--api-key-file, or --allow-unauthenticated to serve anyone who can reach it"
                )
            if keys and not tls:
                log.warning("API keys will cross the network in the clear; see --tls-cert")
        message = "the API key is missing or wrong; send it as `authorization: Bearer KEY`"
        browsers = BrowserPolicy(config, is_local and not keys and not config.http_socket)
        return cls(KeyCheck(keys, message), tls, ClusterCredentials.read(config), browsers)


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
