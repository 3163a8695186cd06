"""Shares a service's random cluster secret with its user's other commands on this host.

The service answers on an abstract Unix socket named after each of its addresses, and each end
checks that the other is the same user. Such a socket is no file, and it ends with its process.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import socket
import struct
from collections.abc import AsyncIterator

from disagg.common.loopback import local_host

log = logging.getLogger(__name__)

ANY_HOST = "*"
_TIMEOUT_SECONDS = 10


@contextlib.asynccontextmanager
async def shared_with_this_user(secret: str, listeners: set[str]) -> AsyncIterator[None]:
    """`listeners` are unix:PATH, or HOST:PORT with an IP address or ANY_HOST."""

    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if _is_this_user(writer.get_extra_info("socket")):
            writer.write(secret.encode())
        writer.close()

    with contextlib.ExitStack() as servers:
        for listener in listeners:
            try:
                servers.callback((await asyncio.start_unix_server(answer, _name(listener))).close)
            except OSError as error:
                message = "cannot share the cluster secret (%s): scale needs --cluster-secret-file"
                log.warning(message, error.strerror)
        yield


def own_secret(address: str) -> str | None:
    """The secret, if this user's service has its HTTP gateway or its controller at `address`."""
    host, port = local_host(address), address.rpartition(":")[2]
    listeners = [f"{host}:{port}", f"{ANY_HOST}:{port}"] if host else []
    for listener in [address] if address.startswith("unix:") else listeners:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as service:
            service.settimeout(_TIMEOUT_SECONDS)
            service.connect(_name(listener))
            if _is_this_user(service):
                return service.recv(4096).decode() or None
    return None


def _name(listener: str) -> str:
    if listener.startswith("unix:"):
        listener = os.path.realpath(listener.removeprefix("unix:"))
    return f"\0disagg-{os.getuid()}-{hashlib.sha256(os.fsencode(listener)).hexdigest()[:32]}"


def _is_this_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", peer)[1] == os.geteuid()
