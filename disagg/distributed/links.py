"""Sockets from one rank to several others, for the hosts' own messages.

A send returns once the kernel has the bytes, and a rank can wait for a message without a timeout.
"""

import contextlib
import secrets
import socket
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

_TOKEN_BYTES = 16


def listen_on(host: str) -> socket.socket:
    return socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )


def connect_star(
    rank: int,
    members: Sequence[int],
    host: str,
    all_gather: Callable[[str], list[str]],
    wait: float,
) -> list[Connection]:
    """Joins the first of `members` to each of the others, and returns this rank's connections.
    Every rank of the worker must call it, each with its own star, or with itself alone."""
    with listen_on(host) as listener:
        token = secrets.token_hex(_TOKEN_BYTES // 2)
        hub = all_gather(f"{host} {listener.getsockname()[1]} {token}")[members[0]].split()
        if rank != members[0]:
            stream = socket.create_connection((hub[0], int(hub[1])), wait)
            stream.sendall(hub[2].encode())
            return [_connection(stream)]
        links: list[Connection] = []
        listener.settimeout(wait)
        while len(links) < len(members) - 1:
            with listener.accept()[0] as stream, contextlib.suppress(OSError):
                stream.settimeout(wait)
                if secrets.compare_digest(stream.recv(_TOKEN_BYTES), token.encode()):
                    links.append(_connection(stream))
        return links


def _connection(stream: socket.socket) -> Connection:
    stream.setblocking(True)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(stream.detach())
