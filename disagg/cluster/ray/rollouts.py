"""The controller's part in a rollout: it keeps the fleet's models, and who still needs them."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from disagg.cluster.ray.fleet_state import FleetState, erase_model_files, save_model_files
from disagg.cluster.resizing import Fits, Retire
from disagg.cluster.rollout import HOLD_SECONDS, NO_ROOM, can_begin, is_loading, next_to_leave
from disagg.common.errors import ConfigError
from disagg.common.settings import ServeConfig
from disagg.v1 import controller_pb2 as pb

log = logging.getLogger(__name__)

# Finds the model that the settings name. It is the launcher's, since it needs the gateway's code.
FindModel = Callable[[ServeConfig], tuple[pb.Model, pb.ModelFiles]]


class Rollouts:
    def __init__(self, state: FleetState, config: ServeConfig, find_model: FindModel) -> None:
        self._state, self._fleet = state, state.fleet
        self._config, self._find_model = config, find_model
        # The gateways get twice as long to find a controller that has restarted.
        self._held_until = dict.fromkeys(self._fleet.models, time.monotonic() + 2 * HOLD_SECONDS)

    async def begin(self, request: pb.RestartRequest, fits: Fits) -> None:
        """Starts a rollout, in place of any that is loading. A DisaggError says why it cannot."""
        fleet, served = self._fleet, self._fleet.models[self._fleet.generation]
        if not fleet.opened:
            raise ConfigError("the model cannot change until every worker has been ready")
        if not can_begin(fleet, fits):
            raise ConfigError(NO_ROOM)
        source = request.model or served.source
        # Clients go on asking for the names that they know.
        names = self._config.served_model_name or tuple(dict.fromkeys([source, *served.names]))
        config = replace(
            self._config, model=source, revision=request.revision or None, served_model_name=names
        )
        model, files = await asyncio.to_thread(self._find_model, config)
        generation = fleet.rollout.generation + 1
        log.info("loading %s beside the served model", model.source)
        save_model_files(generation, files)
        fleet.models[generation].CopyFrom(model)
        fleet.rollout.CopyFrom(
            pb.Rollout(
                generation=generation, source=model.source, grace_seconds=request.grace_seconds
            )
        )
        self._state.save()

    def switch(self, generation: int) -> None:
        fleet = self._fleet
        log.info("new requests go to %s", fleet.models[generation].source)
        fleet.models[fleet.generation].deadline = time.time() + fleet.rollout.grace_seconds
        self.hold([fleet.generation])
        fleet.generation = generation
        self._state.save()

    def abandon(self, reason: str) -> None:
        log.error("cannot change to %s: %s", self._fleet.rollout.source, reason)
        self._fleet.rollout.error = reason
        self._state.save()

    def hold(self, generations: Iterable[int]) -> None:
        for generation in set(generations) & set(self._fleet.models):
            self._held_until[generation] = time.monotonic() + HOLD_SECONDS

    def next_to_leave(self, busy: Collection[str]) -> Retire | None:
        held = [n for n, until in self._held_until.items() if until > time.monotonic()]
        return next_to_leave(self._fleet, held, busy, time.time())

    def forget_unused_models(self) -> None:
        fleet = self._fleet
        used = {fleet.generation, *(member.generation for member in fleet.workers)}
        if is_loading(fleet):
            used.add(fleet.rollout.generation)
        for generation in set(fleet.models) - used:
            del fleet.models[generation]
            self._held_until.pop(generation, None)
            self._state.save()
            erase_model_files(generation)
