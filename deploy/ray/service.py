"""Runs `disagg serve` on the head, detached, for as long as Ray runs there.

service.py start       returns once the service answers
service.py supervise   what `start` leaves behind
"""

import contextlib
import json
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
from plan import HOME, Plan, stamp

from disagg.common.credentials import read_secret
from disagg.common.errors import DisaggError
from disagg.common.rpc import join_address
from disagg.common.settings import ROLES, Role, ServeConfig
from disagg.gateway.api.listeners import socket_path
from disagg.launcher.admin_client import GatewayHttp
from disagg.launcher.config_watch import NOT_APPLIED

SETTINGS, LOG, RECORD = HOME / "serve.yaml", HOME / "service.log", HOME / "service.json"
SERVED = HOME / "served"  # exists once this supervisor's service has been ready
SETTLE_SECONDS = 3600
RESTART_SECONDS = 5


def start() -> None:
    plan = Plan.read()
    config = plan.config()
    for name in ("api-key", "cluster-secret"):
        if not (HOME / name).exists():
            (HOME / name).touch(0o600)
            (HOME / name).write_text(secrets.token_hex(32) + "\n")
    # The service follows the sizes in its file by itself.
    mark = stamp({key: value for key, value in plan.settings.items() if key not in ROLES})
    supervisor = _supervisor()
    if supervisor and supervisor.cmdline()[-1] != mark:
        stop_service()
        supervisor = None
    running = ServeConfig.load(SETTINGS, {}) if supervisor else config
    # A role that the file leaves alone keeps any size that it was scaled to.
    resized = {r: config.workers(r) for r in ROLES if config.workers(r) != running.workers(r)}
    (HOME / "serve.draft.yaml").replace(SETTINGS)
    logged = LOG.stat().st_size if LOG.exists() else 0
    _wait_until_served(supervisor or _detach(mark), config, resized, logged)
    print(
        f"disagg answers on the head: gRPC on port {config.grpc_port}, HTTP on {config.http_port}"
    )
    print(f"Its API keys are in {config.api_key_file}, and its log is {LOG}")


def stop_service() -> None:
    """Stops any running service, and returns once it has drained."""
    if supervisor := _supervisor():
        print("stopping the running service", flush=True)
        supervisor.terminate()
        while _is_alive(supervisor):
            time.sleep(0.2)


def supervise() -> None:
    """Restarts the service when it exits, unless it was never ready: `start` reports that."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raylets = [p for p in psutil.process_iter(["name"]) if p.info["name"] == "raylet"]
    command = [sys.executable, "-m", "disagg", "serve", "--config", str(SETTINGS)]
    while any(map(_is_alive, raylets)):
        with subprocess.Popen(command) as service:
            try:
                while service.poll() is None and any(map(_is_alive, raylets)):
                    time.sleep(0.5)
            except KeyboardInterrupt:
                service.terminate()
                service.wait()
                return
            service.kill()  # `ray down` knows nothing of it
        if not SERVED.exists():
            return
        time.sleep(RESTART_SECONDS * any(map(_is_alive, raylets)))


def _detach(mark: str) -> psutil.Process:
    SERVED.unlink(missing_ok=True)
    command = [sys.executable, __file__, "supervise", mark]
    with LOG.open("a") as log:
        started = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    RECORD.write_text(json.dumps({"pid": started.pid}))
    return started


def _supervisor() -> psutil.Process | None:
    with contextlib.suppress(FileNotFoundError, psutil.Error):
        process = psutil.Process(json.loads(RECORD.read_text())["pid"])
        if process.cmdline()[1:3] == [str(HOME / "launcher/service.py"), "supervise"]:
            return process
    return None


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait_until_served(
    supervisor: psutil.Process, config: ServeConfig, resized: Mapping[Role, int], logged: int
) -> None:
    """Waits until the service is ready, showing its log from byte `logged` on."""
    deadline = time.monotonic() + SETTLE_SECONDS
    with LOG.open(errors="replace") as log:
        log.seek(logged)
        while time.monotonic() < deadline:
            running = _is_alive(supervisor)
            for line in log:
                if '"request_id"' not in line:
                    print(line, end="", flush=True)
                if resized and NOT_APPLIED in line:
                    raise DisaggError("the service refused the new size, and runs as it did")
            if not running:
                raise DisaggError(f"the service did not start; its log is {LOG}")
            with contextlib.suppress(DisaggError):
                status = _status(config)
                sized = resized.items() <= status["wanted"].items()
                if status["workers"] and status["settled"] and sized:
                    SERVED.touch()
                    return
            time.sleep(1)
    raise DisaggError(
        f"not every worker is ready after {SETTLE_SECONDS} s, and the service goes on waiting. "
        "/tmp/ray/session_latest/logs/monitor.* on the head tells how the other hosts' set-up went"
    )


def _status(config: ServeConfig) -> dict[str, Any]:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    url = f"{'https' if config.tls_cert else 'http'}://{join_address(host, config.http_port)}"
    if config.http_socket:
        url = f"unix:{socket_path(config.http_socket)}"
    gateway = GatewayHttp(url, None)
    if config.tls_cert:
        gateway.trust_only(Path(config.tls_cert))
    return gateway.ask("status", read_secret(Path(str(config.cluster_secret_file))))


if __name__ == "__main__":
    try:
        {"start": start, "supervise": supervise}[sys.argv[1]]()
    except DisaggError as error:
        sys.exit(f"error: {error}")
