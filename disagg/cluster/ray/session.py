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
from typing import Any

import psutil

from disagg.cluster.ray import cleanup
from disagg.common.errors import ConfigError
from disagg.common.import_path import is_trusted

_LOOPBACK_ONLY = {
    # Otherwise Ray learns its address by aiming a socket at a public resolver, and binds that.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_enable_metrics_collection": "0",
}
_OBJECT_STORE_BYTES = 80 << 20  # Ray's least; nothing of ours passes through it
_LONGEST_TEMP_ROOT = 22  # Ray's sockets lie below it, and their paths may have 107 bytes


def ray_session(
    address: str | None, fleet_name: str | None = None
) -> contextlib.AbstractContextManager[None]:
    """Connects to Ray. Enter it on the main thread: Ray's processes die with their starter."""
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")  # our lines name their process
    return _joined(address, fleet_name) if address else _private()


@contextlib.contextmanager
def _joined(address: str, fleet_name: str | None) -> Iterator[None]:
    import ray

    try:
        _init(address, fleet_name)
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
    with contextlib.ExitStack() as stack:
        # Ray opens its own folder to everyone, so that lies inside one of mode 700.
        folder = tempfile.TemporaryDirectory(prefix="disagg", dir=root, ignore_cleanup_errors=True)
        home = stack.enter_context(folder)
        command = [sys.executable, "-P", cleanup.__file__, home]
        cleaner = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        stack.enter_context(cleaner)  # it acts when its pipe closes
        earlier = set(psutil.Process().children(recursive=True))

        def started() -> set[psutil.Process]:
            return set(psutil.Process().children(recursive=True)) - earlier

        try:
            with _temporary_files_in(home):
                _init(
                    "local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _temp_dir=f"{home}/r",
                )
            assert cleaner.stdin
            cleaner.stdin.write(b"".join(b"%d\n" % process.pid for process in started()))
            cleaner.stdin.flush()
            yield
        finally:
            processes = started()
            ray.shutdown()
            cleanup.end(processes)  # Ray's agents and workers outlive its shutdown by seconds


def _init(address: str, fleet_name: str | None = None, **options: Any) -> None:
    import ray
    from ray.job_config import JobConfig

    class WithoutWorkingFolder(JobConfig):
        """Ray 2.61 puts the driver's working folder first on every actor's import path."""

        def _serialize(self) -> Any:
            self._py_driver_sys_path[:] = filter(is_trusted, self._py_driver_sys_path)
            return super()._serialize()

    # Its own, so that two services on one cluster do not take each other's workers.
    namespace = f"disagg-{fleet_name or secrets.token_hex(4)}"
    job = WithoutWorkingFolder()
    ray.init(address, namespace=namespace, job_config=job, logging_level=logging.ERROR, **options)


@contextlib.contextmanager
def _temporary_files_in(folder: str) -> Iterator[None]:
    """For the processes started meanwhile, so that a killed one leaves nothing elsewhere."""
    before, os.environ["TMPDIR"] = tempfile.gettempdir(), folder
    try:
        yield
    finally:
        os.environ["TMPDIR"] = before
