"""Starts, drains and stops the controller and its workers, inside a `ray_session`."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray

from disagg.cluster.packing import Nodes
from disagg.cluster.placement import Placement, place
from disagg.cluster.process import forwarded_variables
from disagg.cluster.ray.controller_actor import (
    NAME,
    ON_THE_HEAD,
    controller_actor,
    remove_workers,
    worker_actors,
)
from disagg.cluster.ray.fleet_state import save_new_fleet
from disagg.cluster.ray.nodes import is_placed, node_resources
from disagg.cluster.ray.rollouts import FindModel
from disagg.cluster.ray.worker_actor import find_actor
from disagg.cluster.spec import WorkerSpec
from disagg.common.credentials import ClusterCredentials
from disagg.common.errors import DisaggError
from disagg.common.host_memory import available_memory
from disagg.common.settings import ROLES, ServeConfig
from disagg.v1.controller_pb2 import Model, ModelFiles

log = logging.getLogger(__name__)

FROZEN_SECONDS = 15
REMINDER_SECONDS = 30


@contextlib.asynccontextmanager
async def run_fleet(
    config: ServeConfig,
    model: Model,
    files: ModelFiles,
    credentials: ClusterCredentials,
    find_model: FindModel,
) -> AsyncIterator[str]:
    """Starts the fleet, and yields the controller's address while the workers still load."""
    config, demands, warnings = await _place(config)
    for warning in warnings:
        log.warning("%s", warning)
    variables = forwarded_variables(os.environ)
    if variables and config.ray_address:
        log.info("every rank gets this command's %s", ", ".join(sorted(variables)))
    # API keys never leave the gateway.
    config = replace(config, api_key=())
    template = WorkerSpec("", "decode", config, Path(model.folder), demands, credentials, variables)
    owner = ray.util.placement_group([ON_THE_HEAD])
    save_new_fleet(model, files)
    controller, watchdog = controller_actor(template, find_model, owner), None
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


async def drain_fleet(seconds: float) -> None:
    """Drains the workers for sidecars' requests. The controller dies first, or would add more."""
    if (controller := find_actor(NAME)) is not None:
        ray.kill(controller)
    placed = filter(is_placed, worker_actors().values())
    drains = [actor.drain.remote(seconds, []) for actor in placed]
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*drains, return_exceptions=True), seconds)


async def _place(config: ServeConfig) -> Placement:
    # Ray counts hyper-threads, which slow matrix products down.
    threads_per_core = max((psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1), 1)
    nodes = await _wait_for_the_pools(config) if config.pools else node_resources()
    if not config.ray_address:  # Ray knows a container's memory limit, but not a service's or job's
        nodes = {
            name: {**node, "memory": min(node["memory"], available_memory())}
            for name, node in nodes.items()
        }
    return place(config, nodes, threads_per_core)


async def _wait_for_the_pools(config: ServeConfig) -> Nodes:
    """Returns once each pool has a node, and there are --pool-nodes in all."""
    roles, seconds = [role for role in ROLES if config.workers(role)], 0
    while True:
        nodes = node_resources()
        pooled = [node for node in nodes.values() if any(role in node for role in ROLES)]
        if empty := [role for role in roles if not any(role in node for node in pooled)]:
            awaited = f"a Ray node with the resource {', and one with '.join(empty)}"
        elif len(pooled) < (config.pool_nodes or 0):
            awaited = f"the pools' nodes: {len(pooled)} of {config.pool_nodes} have joined"
        else:
            return nodes
        if seconds % REMINDER_SECONDS == 0:
            log.info("waiting for %s", awaited)
        await asyncio.sleep(1)
        seconds += 1


async def _kill_when_frozen(controller: Any) -> None:
    while True:
        answer = asyncio.wrap_future(controller.address.remote().future())
        # A dead one is Ray's to restart.
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        # Counted in ticks, so that a pause of this process is not held against the controller.
        for _ in range(FROZEN_SECONDS):
            await asyncio.sleep(1)
            if answer.done():
                break
        else:
            log.warning("the controller is frozen, or Ray's head is gone; killing the controller")
            answer.cancel()
            await asyncio.to_thread(ray.kill, controller, no_restart=False)
