"""Shares a service's random cluster secret with its user's other commands on this host."""

import contextlib
import hashlib
import logging
import os
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger(__name__)

_THIS_HOST = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


def secret_file(listener: int | str) -> Path:
    """The secret's file for the service at a port, or at unix:PATH."""
    if isinstance(listener, str):
        path = os.path.realpath(listener.removeprefix("unix:"))
        listener = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"disagg-{os.getuid()}-{listener}.secret")


def local_port(url: str) -> int | None:
    """The URL's port if it is on this host, else None."""
    try:
        parts = urllib.parse.urlsplit(url)
        return parts.port if parts.hostname in _THIS_HOST else None
    except ValueError:
        return None


def own_secret_file(url: str) -> Path | None:
    """The secret's file, if this user's service has its HTTP gateway or controller at `url`."""
    listener = url if url.startswith("unix:") else local_port(url)
    return file if listener and (file := secret_file(listener)).exists() else None


@contextlib.contextmanager
def shared_with_this_user(secret: str, listener: int | str) -> Iterator[None]:
    """Keeps the secret in a file that only this user can read."""
    file = secret_file(listener)
    try:
        file.unlink(missing_ok=True)
        # Exclusive, so that it is never written through a link or a file that someone planted.
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
            stream.write(secret)
    except OSError as error:
        log.warning("cannot write %s (%s): scale needs --cluster-secret-file", file, error.strerror)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            file.unlink()
