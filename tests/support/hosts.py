"""Stand-ins for machines and containers: each has its own processes, /tmp and mounts."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from disagg.cluster.ray import cleanup

ROOT = Path(__file__).parents[2]
# Ray would otherwise aim sockets at addresses outside, to learn its own and to report usage.
QUIET_RAY = dict(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled",
)
# The first of those switches also forbids joining a cluster, so `ray start` alone is let off it.
_RAY = """
import sys
from ray._private import ray_constants, services
if sys.argv[1:2] == ["start"] and "--head" not in sys.argv:
    (own,) = [a.partition("=")[2] for a in sys.argv if a.startswith("--node-ip-address=")]
    services.node_ip_address_from_perspective = lambda address=None: own
    ray_constants.ENABLE_RAY_CLUSTER = True
from ray.scripts.scripts import main
sys.exit(main())
"""


def needs(*programs):
    """CI has installed them, so there a missing one is a failure."""
    if missing := [program for program in programs if not shutil.which(program)]:
        lack(f"needs {', '.join(missing)}")


def needs_isolation():
    if os.getuid() or [name for _, name in socket.if_nameindex()] != ["lo"]:
        lack("needs root, and a network of its own: run make test-deploy")


def lack(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def write_program(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable}\n{source}")
    path.chmod(0o755)


def write_quiet_ray(folder):
    write_program(folder / "ray", _RAY)


def apart(folder, mounts, command):
    """`command` as process 1. `mounts` gives a source for each target; `folder` is for scratch."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
    mounts = dict(mounts)
    tmp = Path(mounts.pop("/tmp", folder / "tmp"))
    steps = [["mount", "--bind", folder / "boot_id", "/proc/sys/kernel/random/boot_id"]]
    needed = [ROOT, folder, Path(sys.prefix), *map(Path, sys.path)]
    for name in {p.parts[2] for p in needed if p.parts[1:2] == ("tmp",) and len(p.parts) > 2}:
        steps += [["mkdir", "-p", tmp / name], ["mount", "--bind", f"/tmp/{name}", tmp / name]]
    steps += [["mkdir", "-p", tmp], ["mount", "--rbind", tmp, "/tmp"]]
    # So that a missing mount point is not made on the real file system.
    steps += [["mount", "-t", "tmpfs", "-o", "mode=755", "none", d] for d in ("/run", "/mnt")]
    for target, source in sorted(mounts.items()):
        if not os.path.exists(target) or target.startswith(("/run/", "/mnt/")):
            assert target.startswith(("/run/", "/mnt/")), target
            steps.append(["mkdir", "-p", target])
        steps.append(["mount", "--bind", source, target])
    steps.append(["exec", *command])
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    return ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script]


class Running:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def output(self):
        return self.log.read_text(errors="replace")

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextlib.contextmanager
def running(command, log, **options):
    with log.open("a") as stream:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            **options,
        )
    started = Running(process, log)
    try:
        yield started
    finally:
        # A change of user undoes --kill-child, and the next test needs the ports.
        inside = started.processes() if process.poll() is None else []
        cleanup.end(inside)
        process.kill()
        process.wait()
        print(f"--- {log}\n{started.output()[-6000:]}")
