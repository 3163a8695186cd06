"""Starts, drains and stops the controller and its workers, inside a `ray_session`."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
from ray.util.placement_group import PlacementGroup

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
from disagg.cluster.ray.fleet_state import (
    FleetState,
    erase_fleet_state,
    save_new_fleet,
    saved_model_files,
    saved_settings_digest,
)
from disagg.cluster.ray.nodes import is_placed, node_resources, show_earlier_jobs_logs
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


class Controlled(NamedTuple):
    """A fleet that this command has started, or has taken over."""

    controller: Any
    address: Awaitable[str]  # the controller's
    owner: PlacementGroup | None = None


async def start_fleet(
    config: ServeConfig,
    model: Model,
    files: ModelFiles,
    credentials: ClusterCredentials,
    find_model: FindModel,
    settings_digest: bytes,
) -> Controlled:
    """Starts the controller, in place of any earlier fleet of this name."""
    config, demands, warnings = await _place(config)
    for warning in warnings:
        log.warning("%s", warning)
    variables = forwarded_variables(os.environ)
    if variables and config.ray_address:
        log.info("every rank gets this command's %s", ", ".join(sorted(variables)))
    # API keys never leave the gateway.
    config = replace(config, api_key=())
    template = WorkerSpec("", "decode", config, Path(model.folder), demands, credentials, variables)
    if config.fleet_name:
        await _remove_earlier_fleet(config.fleet_name)
    owner = None if config.fleet_name else ray.util.placement_group([ON_THE_HEAD])
    save_new_fleet(model, files, settings_digest)
    controller = controller_actor(template, find_model, owner)
    return Controlled(controller, controller.address.remote(), owner)


def files_to_take_over(settings_digest: bytes) -> ModelFiles | None:
    """Those of the served model, if a fleet of this name runs with these settings."""
    if find_actor(NAME) is None or saved_settings_digest() != settings_digest:
        return None
    return saved_model_files(FleetState().fleet.generation)


async def take_over_fleet(config: ServeConfig) -> Controlled:
    log.info("taking over the running fleet %s", config.fleet_name)
    show_earlier_jobs_logs()
    controller = find_actor(NAME)
    counts = {role: count for role in ROLES if (count := getattr(config, role)) is not None}

    async def address() -> str:
        while True:
            with contextlib.suppress(ray.exceptions.ActorUnavailableError):  # Ray is restarting it
                return await controller.take_over.remote(counts)
            await asyncio.sleep(0.2)

    return Controlled(controller, address())


@contextlib.asynccontextmanager
async def run_fleet(fleet: Controlled, stays: Callable[[], bool]) -> AsyncIterator[str]:
    """Yields the controller's address, while the workers may still load. In the end it removes the
    fleet, unless that `stays`. One that has failed before it ever served is removed anyway."""
    watchdog, never_served = None, False
    try:
        try:
            address = await fleet.address
        except ray.exceptions.RayError as error:
            reason = str(error).strip().split("\n")[-1]
            raise DisaggError(f"the controller failed to start: {reason}") from None
        watchdog = asyncio.create_task(_kill_when_frozen(fleet.controller))
        yield address
    except DisaggError:
        never_served = stays() and not FleetState().fleet.opened
        raise
    finally:
        if watchdog:
            watchdog.cancel()
        if never_served or not stays():
            ray.kill(fleet.controller)
            remove_workers()
        if fleet.owner:
            ray.util.remove_placement_group(fleet.owner)


async def drain_fleet(seconds: float) -> None:
    """Drains the workers for sidecars' requests. The controller dies first, or would add more."""
    if (controller := find_actor(NAME)) is not None:
        ray.kill(controller)
    placed = filter(is_placed, worker_actors().values())
    drains = [actor.drain.remote(seconds, []) for actor in placed]
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*drains, return_exceptions=True), seconds)


async def _remove_earlier_fleet(name: str) -> None:
    """Returns once its actors' names are free."""
    if (controller := find_actor(NAME)) is not None:
        log.warning("the fleet %s runs with other settings; replacing it", name)
        ray.kill(controller)
    while ray.util.list_named_actors():
        remove_workers()
        await asyncio.sleep(0.1)
    erase_fleet_state()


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
