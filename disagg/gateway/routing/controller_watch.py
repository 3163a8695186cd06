"""Watches the controller to keep the worker registry and the models' info current."""

import asyncio
import contextlib
import logging
import time

import grpc

from disagg import __version__
from disagg.common.errors import ConfigError, ModelError, other_release
from disagg.gateway.core import GatewayCore
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.routing.registry import RETRY_SECONDS, WorkerRegistry
from disagg.v1.controller_pb2 import GetModelFilesRequest, HoldRequest, WatchRequest
from disagg.v1.controller_pb2_grpc import ControllerStub

log = logging.getLogger(__name__)

WARNING_INTERVAL_SECONDS = 10.0
HOLD_INTERVAL_SECONDS = 1.0


async def watch_controller(core: GatewayCore, address: str) -> None:
    """Watches until cancelled. While the controller is down, the last fleet state is kept."""
    registry, warned_at = core.fleet, time.monotonic()
    registry.controller = address
    while True:
        registry.latest.version = 0  # the next controller may be another service's
        try:
            await _watch(core, ControllerStub(registry.channels.to(address)))
        except ModelError as error:  # as when the temporary folder is full
            if registry.served.info is None:
                raise
            log.error("cannot load the fleet's next model; trying again: %s", error)
            await asyncio.sleep(WARNING_INTERVAL_SECONDS)
        except grpc.aio.AioRpcError as error:
            if (code := error.code()) == grpc.StatusCode.UNIMPLEMENTED and not registry.members:
                raise ConfigError(f"{address} is not a controller: see `disagg status`") from None
            unauthenticated = code == grpc.StatusCode.UNAUTHENTICATED and not registry.members
            if unauthenticated or code == grpc.StatusCode.FAILED_PRECONDITION:
                raise ConfigError(f"the controller at {address} says: {error.details()}") from None
            if registry.connected:
                warned_at = time.monotonic()
            if time.monotonic() - warned_at > WARNING_INTERVAL_SECONDS:
                log.warning("cannot follow the controller at %s: %s", address, error.details())
                warned_at = time.monotonic()
        registry.connected = False
        await asyncio.sleep(RETRY_SECONDS)


async def hold_models(registry: WorkerRegistry) -> None:
    """During a rollout, tells the controller which models this gateway still needs workers of."""
    while True:
        while len(registry.models) < 2:
            await registry.changed()
        needed = [n for n, m in registry.models.items() if m.requests or m is registry.served]
        controller = ControllerStub(registry.channels.to(registry.controller))
        with contextlib.suppress(grpc.aio.AioRpcError):
            await controller.Hold(HoldRequest(generations=needed), timeout=HOLD_INTERVAL_SECONDS)
        await asyncio.sleep(HOLD_INTERVAL_SECONDS)


async def _watch(core: GatewayCore, controller: ControllerStub) -> None:
    registry, call = core.fleet, controller.Watch(WatchRequest(release=__version__))
    try:
        async for fleet in call:
            if error := other_release("the controller", fleet.release, "this gateway", __version__):
                raise ConfigError(error)
            infos = {m.info.digest: m.info for m in registry.models.values() if m.info}
            for generation, model in fleet.models.items():
                if model.digest not in infos:
                    request = GetModelFilesRequest(generation=generation)
                    packed = await controller.GetModelFiles(request)
                    if packed.digest != model.digest:
                        return  # the model is gone, or another service has taken the address
                    trusted = core.trust_remote_code
                    infos[model.digest] = await asyncio.to_thread(ModelInfo.unpack, packed, trusted)
                    del packed
            before, registry.connected = core.fleet.served.info, True
            registry.update(fleet, infos)
            if core.model_info is not before:
                log.info("serving %s", core.model_info.name)
            del infos, before  # or a model that has left would stay in memory
    finally:
        call.cancel()
