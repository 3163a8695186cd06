"""Keeps a gateway's view of the fleet, and a sidecar's model card, up to date."""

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

COMPLAINT_SECONDS = 10.0


async def watch_controller(core: GatewayCore, address: str) -> None:
    """Runs until cancelled. While the controller is away, its last word stands."""
    view, complained_at = core.fleet, time.monotonic()
    view.controller = address
    while True:
        view.latest.version = 0  # the next controller may be another service's
        try:
            await _watch(core, ControllerStub(view.channels.to(address)))
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED and not view.members:
                raise ConfigError(f"{address} is not a controller: see `disagg status`") from None
            unauthenticated = error.code() == grpc.StatusCode.UNAUTHENTICATED and not view.members
            if unauthenticated or error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise ConfigError(f"the controller at {address} says: {error.details()}") from None
            if view.connected:
                complained_at = time.monotonic()
            if time.monotonic() - complained_at > COMPLAINT_SECONDS:
                log.warning("cannot follow the controller at %s: %s", address, error.details())
                complained_at = time.monotonic()
        view.connected = False
        await asyncio.sleep(RETRY_SECONDS)


async def _watch(core: GatewayCore, controller: ControllerStub) -> None:
    view, call = core.fleet, controller.Watch(WatchRequest(release=__version__))
    try:
        async for fleet in call:
            if error := other_release("the controller", fleet.release, "this gateway", __version__):
                raise ConfigError(error)
            if core.is_sidecar and fleet.model_digest != view.latest.model_digest:
                view.forget_model()
                view.latest.model_digest = ""
                packed = await controller.GetModelFiles(GetModelFilesRequest())
                if packed.digest != fleet.model_digest:
                    return  # another service has taken the address meanwhile
                core.adopt(await asyncio.to_thread(ModelInfo.unpack, packed))
                log.info("serving %s", packed.name)
                del packed
            view.connected = True
            view.update(fleet)
    finally:
        call.cancel()
