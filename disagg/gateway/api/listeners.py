"""Checks that the gateway's ports and sockets are free, before the workers load the model."""

import socket
from pathlib import Path

from disagg.common import rpc
from disagg.common.errors import ConfigError
from disagg.common.settings import GatewayConfig


def check_listeners(config: GatewayConfig) -> None:
    grpc_at = config.grpc_socket or config.grpc_port
    http_at = config.http_socket or config.http_port
    if grpc_at == http_at != 0:
        kind = "socket" if config.grpc_socket else "port"
        raise ConfigError(f"--grpc-{kind} and --http-{kind} are both {grpc_at}")
    for name, where in (("grpc", grpc_at), ("http", http_at)):
        if isinstance(where, int):
            check_port(config.host, where, f"--{name}-port")
        else:
            _check_socket(socket_path(where), f"--{name}-socket")


def check_port(host: str, port: int, flag: str) -> None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        address = rpc.join_address(host, port)
        raise ConfigError(f"cannot listen on {address} ({flag}): {error.strerror}") from None


def socket_path(setting: str) -> Path:
    return Path(setting.removeprefix("unix:")).expanduser().absolute()


def _check_socket(path: Path, flag: str) -> None:
    """Removes a stale Unix socket and refuses a live one, which gRPC and aiohttp would replace."""
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                try:
                    probe.connect(str(path))
                except ConnectionRefusedError:
                    path.unlink()
        with socket.socket(socket.AF_UNIX) as probe:
            probe.bind(str(path))
    except OSError as error:
        raise ConfigError(f"cannot listen on {path} ({flag}): {error.strerror or error}") from None
    path.unlink(missing_ok=True)
