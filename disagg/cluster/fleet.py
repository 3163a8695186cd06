"""A controller and its workers, for as long as a `with` block lasts. Needs a `ray_session`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray

from disagg.cluster.controller_actor import ON_THE_HEAD, controller_actor, remove_workers
from disagg.cluster.placement import share_of
from disagg.cluster.spec import WorkerSpec
from disagg.config import ServeConfig
from disagg.errors import DisaggError
from disagg.keys import ClusterKeys

log = logging.getLogger(__name__)

FROZEN_SECONDS = 15


@contextlib.asynccontextmanager
async def run_fleet(config: ServeConfig, folder: Path, keys: ClusterKeys) -> AsyncIterator[str]:
    """Yields the controller's address at once; the workers are still loading."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    # Ray counts hyper-threads, which slow matrix products down.
    threads_per_core = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1)
    cores = int(max(node.get("CPU", 1) for node in nodes)) // max(threads_per_core, 1)
    share = share_of(config, gpus, cores)
    # API keys never leave the gateway.
    template = WorkerSpec("", "decode", replace(config, api_key=()), folder, share, keys)
    owner = ray.util.placement_group([ON_THE_HEAD])
    controller, watchdog = controller_actor(template, owner), None
    try:
        try:
            address = await controller.address.remote()
        except ray.exceptions.RayError as error:
            reason = str(error).strip().split("\n")[-1]
            raise DisaggError(f"the controller failed to start: {reason}") from None
        watchdog = asyncio.create_task(_kill_when_frozen(controller))
        yield address
    finally:
        if watchdog:
            watchdog.cancel()
        ray.kill(controller)
        remove_workers()
        ray.util.remove_placement_group(owner)


async def _kill_when_frozen(controller: Any) -> None:
    while True:
        answer = asyncio.wrap_future(controller.address.remote().future())
        # Counted in ticks, so that a pause of this process is not held against the controller.
        for _ in range(FROZEN_SECONDS):
            await asyncio.sleep(1)
            if answer.done():
                answer.exception()  # a dead one is Ray's to restart
                break
        else:
            log.warning("the controller is frozen, or Ray's head is gone; killing the controller")
            answer.cancel()
            await asyncio.to_thread(ray.kill, controller, no_restart=False)
