"""Starts Ray on this host, unless it already runs as the cluster file asks.

node.py ray start --head ...
node.py ray start --address=HEAD:PORT ...
"""

import json
import os
import socket
import subprocess
import sys

import psutil
from plan import Plan, stamp
from ray._private.accelerators import get_accelerator_manager_for_resource
from ray._raylet import GcsClient
from ray.core.generated.gcs_pb2 import GcsNodeInfo
from service import stop_service

from disagg.common.descriptors import raise_descriptor_limit
from disagg.common.errors import DisaggError

LABEL, RAY_PORT = "disagg-stamp", 6379


def start_node(command: list[str]) -> None:
    plan = Plan.read()
    config = plan.config()
    reached_at = os.environ["SSH_CONNECTION"].split()[2]
    is_head = "--head" in command
    address = socket.gethostbyname(plan.head) if is_head and plan.head else reached_at
    given = dict(flag.split("=", 1) for flag in command if "=" in flag)
    gcs = given.get("--address") or f"{address}:{given.get('--port', RAY_PORT)}"
    gpus = get_accelerator_manager_for_resource("GPU").get_current_node_num_accelerators()
    command = [
        *command,
        f"--node-ip-address={address}",
        "--object-store-memory=100000000",  # nothing of ours passes through it
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
    ]
    if places := plan.places(config, address, gpus):
        command.append(f"--resources={json.dumps(places)}")
    # The head's autoscaler reads the list of hosts only as it starts.
    mark = stamp(command, plan.hosts if is_head else None)
    if _has_joined(gcs, mark):
        print("Ray already runs here as asked")
        return
    stop_service()
    subprocess.run(["ray", "stop"], check=True)
    raise_descriptor_limit()
    # Or Ray waits five minutes for a reply that a partition has swallowed.
    os.environ.setdefault("RAY_grpc_client_keepalive_time_ms", "20000")
    subprocess.run([*command, f"--labels={LABEL}={mark}"], check=True, start_new_session=True)


def _has_joined(gcs: str, mark: str) -> bool:
    """Whether this node is in the cluster. A raylet outlives its head, so the head is asked."""
    raylets = (p for p in psutil.process_iter(["name", "cmdline"]) if p.info["name"] == "raylet")
    if not any(mark in " ".join(raylet.info["cmdline"] or ()) for raylet in raylets):
        return False
    host, _, port = gcs.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=5).close()
    except OSError:
        return False
    nodes = GcsClient(address=gcs).get_all_node_info(timeout=30).values()
    return any(n.state == GcsNodeInfo.ALIVE and n.labels.get(LABEL) == mark for n in nodes)


if __name__ == "__main__":
    try:
        start_node(sys.argv[1:])
    except (DisaggError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
