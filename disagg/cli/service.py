"""A whole service on this machine: Ray, the fleet and a gateway, for as long as some work lasts."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

import uvloop
from rich.console import Console
from rich.progress import Progress

from disagg import hub
from disagg.cluster.local_ray import ray_session
from disagg.config import ServeConfig
from disagg.errors import DisaggError
from disagg.gateway.card import ModelCard
from disagg.gateway.doors import Doors
from disagg.gateway.fleet_view import FleetView
from disagg.gateway.server import Gateway, check_ports
from disagg.logs import log_to_stderr
from disagg.v1.controller_pb2 import WORKER_STATE_FAILED, WORKER_STATE_READY

_SIGNALS = signal.SIGINT, signal.SIGTERM


def run_service(config: ServeConfig, work: Callable[[Gateway], Coroutine[Any, Any, Any]]) -> Any:
    """Run `work` once every worker is ready, then stop everything. SIGINT and SIGTERM drain the
    gateway, stop everything and raise KeyboardInterrupt."""
    log_to_stderr("gateway")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    doors = Doors.read(config)
    check_ports(config.host, config.grpc_port, config.http_port)
    folder = hub.locate(config.model)
    card = ModelCard.read(folder, config.served_model_name or config.model, config.chat_template)
    try:
        with ray_session(config.ray_address):
            try:
                return uvloop.run(_until_signalled(_serving(config, folder, card, doors), work))
            finally:
                for number in _SIGNALS:  # a second signal must not cut the clean-up short
                    signal.signal(number, signal.SIG_IGN)
    except (asyncio.CancelledError, SystemExit):  # while it starts, Ray turns SIGTERM into an exit
        raise KeyboardInterrupt from None
    finally:
        for number in _SIGNALS:
            signal.signal(number, signal.default_int_handler)


async def _until_signalled(
    service: contextlib.AbstractAsyncContextManager[Gateway],
    work: Callable[[Gateway], Coroutine[Any, Any, Any]],
) -> Any:
    """A first signal starts the drain; a second cancels it."""
    task = asyncio.current_task()
    assert task
    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with service as gateway:
        return await work(gateway)


@contextlib.asynccontextmanager
async def _serving(
    config: ServeConfig, folder: Path, card: ModelCard, doors: Doors
) -> AsyncIterator[Gateway]:
    from disagg.cluster.fleet import run_fleet  # imports Ray, which must wait for the session

    gateway = Gateway(card, config, doors)
    async with run_fleet(config, folder, doors.cluster) as controller:
        try:
            await gateway.listen()
            gateway.follow(controller)
            await _wait_for_workers(gateway.core.fleet)
            yield gateway
        finally:
            await gateway.stop()


async def _wait_for_workers(fleet: FleetView) -> None:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bars, quarters = {}, dict[str, int]()
        while not fleet.ready:
            await fleet.changed()
            for member in fleet.members:
                if member.state == WORKER_STATE_FAILED:
                    raise DisaggError(member.error)
                done = 1.0 if member.state == WORKER_STATE_READY else member.progress
                if member.id not in bars:
                    bars[member.id] = progress.add_task(f"loading {member.id}", total=1)
                progress.update(bars[member.id], completed=done)
                if not console.is_terminal and int(4 * done) > quarters.get(member.id, 0):
                    quarters[member.id] = int(4 * done)
                    console.print(f"loading {member.id}: {done:.0%}")
