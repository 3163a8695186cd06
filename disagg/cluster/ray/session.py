"""Connects to Ray: a private cluster that stays on loopback, or one that already runs.

Ray reads its switches as it is imported, so nothing may import it before `ray_session` has run.
"""

import contextlib
import functools
import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import psutil

from disagg.cluster.ray import cleanup
from disagg.common.errors import ConfigError

_LOOPBACK_ONLY = {
    # Otherwise Ray learns its address by aiming a socket at a public resolver, and binds that.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_enable_metrics_collection": "0",
}
_OBJECT_STORE_BYTES = 80 << 20  # Ray's least; nothing of ours passes through it
_LONGEST_TEMP_ROOT = 24  # Ray's sockets lie below it, and their paths may have 107 bytes


def ray_session(address: str | None) -> contextlib.AbstractContextManager[None]:
    """Connects to Ray. Enter it on the main thread: Ray's processes die with their starter."""
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")  # our lines name their process
    return _joined(address) if address else _private()


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address, namespace=_namespace(), logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        reason = str(error).split("\n")[0]
        raise ConfigError(f"--ray-address {address}: {reason}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _private() -> Iterator[None]:
    # A token and a folder of its own keep it apart from any other Ray on this host.
    os.environ.update(_LOOPBACK_ONLY, RAY_AUTH_MODE="token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Ray reads it once a process
    import ray
    from ray._private import node, services

    # Ray 2.61 has no option for either. Its API server starts even with no dashboard, and queries
    # cloud metadata addresses. Its processes share our process group, so a SIGTERM to the group,
    # as `timeout` sends, would end them before the drain.
    node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    services.ConsolePopen = functools.partial(subprocess.Popen, start_new_session=True)  # type: ignore

    root = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_ROOT else "/tmp"
    earlier = set(psutil.Process().children(recursive=True))

    def started() -> set[psutil.Process]:
        return set(psutil.Process().children(recursive=True)) - earlier

    with tempfile.TemporaryDirectory(prefix="disagg", dir=root, ignore_cleanup_errors=True) as home:
        try:
            ray.init(
                "local",
                namespace=_namespace(),
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _temp_dir=home,
            )
            pids = [str(process.pid) for process in started()]
            command = [sys.executable, "-m", cleanup.__name__, home, *pids]
            # Kept in a variable: it acts when its pipe closes.
            _cleaner = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            yield
        finally:
            processes = started()
            ray.shutdown()
            cleanup.end(processes)  # Ray's agents and workers outlive its shutdown by seconds


def _namespace() -> str:
    """Its own, so that two services on one cluster do not take each other's workers."""
    return f"disagg-{secrets.token_hex(4)}"
