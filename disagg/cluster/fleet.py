"""A controller and its workers, for as long as a `with` block lasts. Needs a `ray_session`."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import psutil
import ray

from disagg.cluster.controller import ControllerActor
from disagg.cluster.placement import share_of
from disagg.cluster.worker_actor import WorkerSpec
from disagg.config import Role, ServeConfig


@contextlib.asynccontextmanager
async def run_fleet(config: ServeConfig, folder: Path) -> AsyncIterator[str]:
    """Yields the controller's address at once; the workers are still loading."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    # Ray counts hyper-threads, which slow matrix products down.
    threads_per_core = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1)
    cores = int(max(node.get("CPU", 1) for node in nodes)) // max(threads_per_core, 1)
    share = share_of(config, gpus, cores)
    counts: dict[Role, int] = {"prefill": config.prefill, "decode": config.decode}
    specs = [
        WorkerSpec(f"{role}-{number}", role, config, folder, share)
        for role, count in counts.items()
        for number in range(count)
    ]
    controller: Any = ray.remote(ControllerActor).options(num_cpus=0).remote()
    try:
        yield await controller.start.remote(specs)
    finally:
        ray.kill(controller)
        # Each connection to Ray has a namespace of its own, so these names are only ours.
        for spec in specs:
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(spec.id))
