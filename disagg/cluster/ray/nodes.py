"""Queries of Ray's nodes and of where a worker runs. Some calls here are private to Ray."""

import os
from typing import Any

import ray
from ray._private.state import state
from ray._private.worker import global_worker

from disagg.cluster.ray.placement_groups import nodes_of_group
from disagg.cluster.ray.worker_actor import find_actor

_LEAST_FREE_BYTES = 64 << 10


def node_resources() -> dict[str, dict[str, float]]:
    """By node id, for the nodes that live and are not leaving."""
    leaving = leaving_nodes()
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {name: alive[name] for name in sorted(alive.keys() - leaving)}


def leaving_nodes() -> set[str]:
    """The nodes that Ray is draining, as it does on SIGTERM to `ray start --block`."""
    return set(state.get_draining_nodes())


def nodes_of(worker: str) -> list[str]:
    """The node of each of a worker's bundles; none while it waits for room."""
    if bundles := nodes_of_group(worker):
        return bundles
    actor = find_actor(worker)
    return [_record(actor)["Address"]["NodeID"]] if actor and is_placed(actor) else []


def is_placed(actor: Any) -> bool:
    return _record(actor).get("State") == "ALIVE"


def restarts_of(actor: Any) -> int:
    """How often Ray has started the actor's process again."""
    return int(_record(actor).get("NumRestarts", 0))


def full_folder() -> str:
    """Ray's folder on this node if it has no room, without which no actor can start; else ""."""
    folder = global_worker.node.get_temp_dir_path()
    disk = os.statvfs(folder)
    is_full = disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES or (
        disk.f_files and not disk.f_favail
    )
    return folder if is_full else ""


def show_earlier_jobs_logs() -> None:
    """A fleet's actors belong to the job that started it, and Ray shows a driver only its own."""
    global_worker._filter_logs_by_job = False


def _record(actor: Any) -> dict[str, Any]:
    return state.actor_table(actor._actor_id.hex())
