"""The Ray actor around the controller. It also removes the fleet if the command is killed."""

import asyncio
import logging
import os
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from disagg.cluster.placement import Counts
from disagg.cluster.ray.controller import Controller
from disagg.cluster.ray.fleet_state import erase_fleet_state
from disagg.cluster.ray.placement_groups import remove_group
from disagg.cluster.ray.rollouts import FindModel
from disagg.cluster.ray.worker_actor import find_actor
from disagg.cluster.spec import WorkerSpec
from disagg.common.logs import log_to_stderr

log = logging.getLogger(__name__)

NAME = "controller"
# Ray gives its head node one unit of this.
ON_THE_HEAD = {"node:__internal_head__": 0.001}
OWNER_CHECK_SECONDS = 1.0


def controller_actor(
    template: WorkerSpec, find_model: FindModel, owner: PlacementGroup | None
) -> Any:
    """Starts the controller's actor, detached, so that it can clean up after a killed command. Ray
    removes the placement group `owner` when the command ends, which is how the actor knows. With
    no owner, the fleet outlives the command."""
    options = ray.remote(ControllerActor).options(
        name=NAME, lifetime="detached", max_restarts=-1, num_cpus=0, resources=ON_THE_HEAD
    )
    return options.remote(template, find_model, owner)


def worker_actors() -> dict[str, Any]:
    """The workers' actors by name: all the others in this service's own Ray namespace."""
    actors = {name: find_actor(name) for name in ray.util.list_named_actors() if name != NAME}
    return {name: actor for name, actor in actors.items() if actor is not None}


def remove_workers() -> None:
    for name, actor in worker_actors().items():
        ray.kill(actor)
        remove_group(name)
    erase_fleet_state()


class ControllerActor:
    """Hosts a Controller, which is no actor itself since Ray pickles every method of one."""

    async def __init__(  # type: ignore[misc]
        self, template: WorkerSpec, find_model: FindModel, owner: PlacementGroup | None
    ) -> None:
        log_to_stderr(NAME, template.config)
        self._address: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._run(template, find_model, owner))

    async def address(self) -> str:
        return await asyncio.shield(self._address)

    async def take_over(self, counts: Counts) -> str:
        address = await self.address()
        self._controller.take_sizes(counts)
        return address

    async def _run(
        self, template: WorkerSpec, find_model: FindModel, owner: PlacementGroup | None
    ) -> None:
        try:
            if _exists(owner):
                self._controller = controller = Controller(template, find_model)
                self._address.set_result(await controller.listen())
                running = asyncio.create_task(controller.run())
                while _exists(owner):
                    if (await asyncio.wait([running], timeout=OWNER_CHECK_SECONDS))[0]:
                        running.result()
            # Nothing yields from here on, so no supervisor can start a worker again.
            remove_workers()
            ray.kill(ray.get_runtime_context().current_actor)
        except Exception as error:
            log.exception("failed; Ray will start it again")
            if not self._address.done():
                self._address.set_exception(error)
            await asyncio.sleep(OWNER_CHECK_SECONDS)
        os._exit(1)


def _exists(owner: PlacementGroup | None) -> bool:
    if owner is None:
        return True
    return (ray.util.placement_group_table(owner) or {}).get("state", "REMOVED") != "REMOVED"
