"""Three network namespaces that stand for three hosts, each with a node of one Ray cluster.

It needs root, `ip`, `unshare` and /dev/net/tun. No namespace has a route to anything else.
"""

import contextlib
import json
import os
import secrets
import shlex
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from benchmarks.switch import MTU, Switch, mac_address

# The first is Ray's head, with the gateway, the controller and the caller. Whichever of the others
# is cut off, it can still reach a worker of each role.
POOLS = [{"prefill": 1}, {"prefill": 1, "decode": 1}, {"decode": 1}]
ADDRESSES = [f"192.0.2.{number + 1}" for number in range(len(POOLS))]
RAY_ADDRESS = f"{ADDRESSES[0]}:6379"
FLAGS = [f"--ray-address={RAY_ADDRESS}", "--pools", f"--pool-nodes={len(POOLS)}"]

_START_SECONDS = 120
_RESOLVER = "nameserver 127.0.0.1\n"
_INSIDE = "DISAGG_BENCHMARK_ISOLATED"
_ENVIRONMENT = {
    # Ray would otherwise aim sockets at addresses outside, to learn its own and to report usage.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_enable_metrics_collection": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_grpc_client_keepalive_time_ms": "20000",  # as in the chart, and under `ray up`
    "UCX_TLS": "tcp",  # or NIXL would find that the hosts share their memory
}
# `ray start`, with no API server, which queries cloud metadata addresses. The first switch above
# also forbids joining a cluster, so this process alone is let off it, and is told its address.
_RAY = """
import sys
from ray._private import node, ray_constants, services
own = sys.argv.pop(1)
services.node_ip_address_from_perspective = lambda address=None: own
ray_constants.ENABLE_RAY_CLUSTER = True
node.Node.start_api_server = lambda *_, **__: None
from ray.scripts.scripts import main
main()
"""


def isolate() -> None:
    """Runs this program again, with a network, processes and mounts of its own. Whatever it starts
    then ends with it."""
    if _INSIDE not in os.environ:
        if os.geteuid():
            sys.exit("network namespaces need root")
        options = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        # The shell is process 1, which must reap the orphans.
        command = ["unshare", *options, "bash", "-c", '"$@"; exit $?', "-", *sys.orig_argv]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1"})


@contextlib.contextmanager
def three_hosts(folder: Path, delay: float, loss: float, seed: int) -> Iterator[Switch]:
    """Call `isolate` first. `folder` gets the nodes' logs and files."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("this process must have a network namespace of its own")
    os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    if Path("/etc/resolv.conf").read_text() != _RESOLVER:
        (folder / "resolv.conf").write_text(_RESOLVER)
        _run("mount", "--bind", folder / "resolv.conf", "/etc/resolv.conf")
    _run("mount", "-t", "tmpfs", "none", "/run")  # for the namespaces' names, and Ray's files
    _run("mount", "-t", "sysfs", "none", "/sys")  # UCX looks for this namespace's devices there
    switch = Switch(len(POOLS), delay, loss, seed)
    for host in range(len(POOLS)):
        _plug_in(host)
    switch.start()
    nodes = []
    for host in range(len(POOLS)):
        nodes.append(_start_node(host, folder))
        deadline = time.monotonic() + _START_SECONDS
        while not _is_listening(RAY_ADDRESS):
            if time.monotonic() > deadline:
                sys.exit((folder / "node0.log").read_text())
            time.sleep(0.2)
    try:
        yield switch
    finally:
        for node in nodes:
            node.kill()


def _plug_in(host: int) -> None:
    ip, tap = ["ip"], f"tap{host}"
    if host:
        _run("ip", "netns", "add", f"host{host}")
        _run("ip", "link", "set", tap, "netns", f"host{host}")
        ip += ["-n", f"host{host}"]
    _run(*ip, "link", "set", "lo", "up")
    _run(*ip, "address", "add", f"{ADDRESSES[host]}/24", "dev", tap)
    _run(*ip, "link", "set", tap, "address", mac_address(host), "mtu", MTU, "up")


def _start_node(host: int, folder: Path) -> subprocess.Popen[bytes]:
    """Ray ends a node that stays cut off, so it is started again, as a supervisor would."""
    own = ADDRESSES[host]
    ray = [sys.executable, "-c", _RAY, own, "start", "--block", f"--node-ip-address={own}"]
    ray += ["--num-cpus=1", f"--object-store-memory={80 << 20}"]
    ray += [f"--resources={json.dumps(POOLS[host])}", "--temp-dir=/run/ray"]
    head = ["--head", "--port=6379", "--include-dashboard=false"]
    ray += [f"--address={RAY_ADDRESS}"] if host else head
    script = f"while true; do {shlex.join(ray)}; sleep 1; done"
    command = ["bash", "-c", script]
    if host:  # with a boot id of its own, a host's workers map no other's memory
        (boot_id := folder / f"boot_id{host}").write_text(f"{uuid.uuid4()}\n")
        mount = shlex.join(["mount", "--bind", str(boot_id), "/proc/sys/kernel/random/boot_id"])
        mount += " && mount -t tmpfs none /run/ray"
        command = ["ip", "netns", "exec", f"host{host}", "bash", "-c", f"{mount} && {script}"]
    with (folder / f"node{host}.log").open("w") as log:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def _is_listening(address: str) -> bool:
    host, _, port = address.partition(":")
    with socket.socket() as probe:
        return not probe.connect_ex((host, int(port)))


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)
