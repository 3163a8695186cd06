"""Watches the controller to keep the worker registry and a sidecar's model info current."""

import asyncio
import logging
import time

import grpc

from disagg import __version__
from disagg.common.errors import ConfigError, other_release
from disagg.gateway.core import GatewayCore
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.routing.registry import RETRY_SECONDS
from disagg.v1.controller_pb2 import GetModelFilesRequest, WatchRequest
from disagg.v1.controller_pb2_grpc import ControllerStub

log = logging.getLogger(__name__)

WARNING_INTERVAL_SECONDS = 10.0


async def watch_controller(core: GatewayCore, address: str) -> None:
    """Watches until cancelled. While the controller is down, the last fleet state is kept."""
    registry, warned_at = core.fleet, time.monotonic()
    registry.controller = address
    while True:
        registry.latest.version = 0  # the next controller may be another service's
        try:
            await _watch(core, ControllerStub(registry.channels.to(address)))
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


async def _watch(core: GatewayCore, controller: ControllerStub) -> None:
    registry, call = core.fleet, controller.Watch(WatchRequest(release=__version__))
    try:
        async for fleet in call:
            if error := other_release("the controller", fleet.release, "this gateway", __version__):
                raise ConfigError(error)
            if core.is_sidecar and fleet.model_digest != registry.latest.model_digest:
                registry.forget_model()
                registry.latest.model_digest = ""
                packed = await controller.GetModelFiles(GetModelFilesRequest())
                if packed.digest != fleet.model_digest:
                    return  # another service has taken the address meanwhile
                trusted = core.trust_remote_code
                core.model_info = await asyncio.to_thread(ModelInfo.unpack, packed, trusted)
                log.info("serving %s", packed.name)
                del packed
            registry.connected = True
            registry.update(fleet)
    finally:
        call.cancel()
