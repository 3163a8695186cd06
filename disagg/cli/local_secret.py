"""How `disagg scale` learns the random secret of the same user's `disagg serve` on this host."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger(__name__)


def secret_file(http_port: int) -> Path:
    return Path(tempfile.gettempdir(), f"disagg-{os.getuid()}-{http_port}.secret")


@contextlib.contextmanager
def shared_with_this_user(secret: str, http_port: int) -> Iterator[None]:
    file = secret_file(http_port)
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
