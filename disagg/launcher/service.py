"""Starts and stops a whole service: Ray, the controller, the workers and a gateway."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import uvloop
from rich.console import Console
from rich.progress import Progress

from disagg.cluster.ray.session import ray_session
from disagg.cluster.takeover import settings_digest
from disagg.common import hub
from disagg.common.errors import DisaggError
from disagg.common.logs import log_to_stderr, with_log_format
from disagg.common.settings import API_KEY_VARIABLE, ServeConfig
from disagg.gateway.api.authentication import Authentication
from disagg.gateway.api.listeners import check_listeners, check_port
from disagg.gateway.api.status import requests_are_open
from disagg.gateway.model_info import ModelInfo, load_model_info
from disagg.gateway.process import tune_process
from disagg.gateway.routing.registry import WorkerRegistry
from disagg.gateway.server import Gateway
from disagg.launcher.config_watch import resize_with_the_file
from disagg.launcher.local_secret import ANY_HOST, shared_with_this_user
from disagg.launcher.models import describe_model, find_next_model
from disagg.launcher.signals import SIGNALS, cancel_on_signals, no_signal_lost
from disagg.v1.controller_pb2 import WORKER_STATE_FAILED, WORKER_STATE_READY, Model, ModelFiles

if TYPE_CHECKING:
    from disagg.cluster.ray.fleet import Controlled

log = logging.getLogger(__name__)

Work = Callable[[Gateway], Coroutine[Any, Any, Any]]
Control = Callable[[], Awaitable["Controlled"]]


class _Found(NamedTuple):
    config: ServeConfig  # with the model's commit
    info: ModelInfo
    model: Model
    files: ModelFiles


def serve_until_signalled(
    config: ServeConfig,
    file: Path | None,
    reread: Callable[[], ServeConfig],
    on_ready: Callable[[Gateway], None],
) -> None:
    """Runs `disagg serve`. `reread` loads `file` and the flags again, for --watch-config."""

    async def serve(gateway: Gateway) -> None:
        listeners = set() if config.cluster_secret_file else _local_listeners(gateway)
        async with shared_with_this_user(gateway.auth.cluster.secret, listeners):
            on_ready(gateway)
            if config.watch_config and file:
                await resize_with_the_file(gateway.core.fleet, config, file, reread)
            await asyncio.Event().wait()

    run_service(config, serve, brief=False)


def _local_listeners(gateway: Gateway) -> set[str]:
    """Where `scale` finds the HTTP gateway, and a sidecar the controller."""
    everywhere = "0.0.0.0", "::"
    ports = {f"{ANY_HOST if ip in everywhere else ip}:{port}" for ip, port in gateway.http_sockets}
    return {gateway.core.fleet.controller, *(ports or [gateway.http_address])}


def run_service(config: ServeConfig, work: Work, *, brief: bool = True) -> Any:
    """Starts a service, runs `work` once every worker is ready, and stops the service. SIGINT and
    SIGTERM drain it and raise KeyboardInterrupt. `brief` logs as text, and no requests."""
    if brief:
        config = replace(config, log_format="text", no_request_log=True)
    config = with_log_format(config)
    log_to_stderr("gateway", config)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    auth = Authentication.read(config)
    os.environ.pop(API_KEY_VARIABLE, None)  # or every process of a private Ray would inherit it
    check_listeners(config)
    if not config.ray_address:
        check_port("127.0.0.1", config.controller_port, "--controller-port")
    digest = settings_digest(config, auth.cluster.secret)
    # A named fleet may be running, and by now with another model.
    first = None if config.fleet_name else _find_model(config)
    try:
        with contextlib.ExitStack() as session:
            with no_signal_lost():
                session.enter_context(ray_session(config.ray_address, config.fleet_name))
            model_info, control = _choose_fleet(config, first, auth, digest)
            try:
                return uvloop.run(_run(config, model_info, control, auth, work))
            finally:
                for number in SIGNALS:  # a second signal must not cut the clean-up short
                    signal.signal(number, signal.SIG_IGN)
    except (asyncio.CancelledError, SystemExit):  # while it starts, Ray turns SIGTERM into an exit
        raise KeyboardInterrupt from None
    finally:
        for number in SIGNALS:
            signal.signal(number, signal.default_int_handler)


def _find_model(config: ServeConfig) -> _Found:
    config, folder = hub.pin(config, weights=not config.pools)
    info, files = load_model_info(folder, config)
    return _Found(config, info, describe_model(config, folder, files), files)


def _choose_fleet(
    config: ServeConfig, found: _Found | None, auth: Authentication, digest: bytes
) -> tuple[ModelInfo, Control]:
    """The served model, and a function that starts its fleet or takes the running one over."""
    from disagg.cluster.ray import fleet  # imports Ray, after the session

    if not found and (files := fleet.files_to_take_over(digest)):
        info = ModelInfo.unpack(files, config.trust_remote_code)
        return info, partial(fleet.take_over_fleet, config)
    config, info, model, files = found or _find_model(config)
    arguments = config, model, files, auth.cluster, find_next_model, digest
    return info, partial(fleet.start_fleet, *arguments)


async def _run(
    config: ServeConfig, model_info: ModelInfo, control: Control, auth: Authentication, work: Work
) -> Any:
    from disagg.cluster.ray.fleet import drain_fleet, run_fleet

    def fleet_stays() -> bool:
        return bool(config.fleet_name) and signal.SIGINT not in signals

    signals = cancel_on_signals()
    tune_process()
    gateway = Gateway(model_info, config, auth)
    try:
        await gateway.listen()  # first, so that /health answers while nodes are awaited
        async with run_fleet(await control(), fleet_stays) as controller:
            as_text = config.log_format == "text"
            loading = asyncio.create_task(_wait_for_workers(gateway.core.fleet, as_text))
            try:
                # Following the controller ends only if it refuses this gateway.
                await next(asyncio.as_completed([loading, gateway.follow(controller)]))
                return await work(gateway)
            finally:
                loading.cancel()
                deadline = time.monotonic() + config.drain_seconds
                await gateway.drain()
                if not fleet_stays() and await requests_are_open(gateway.core):
                    await drain_fleet(max(0, deadline - time.monotonic()))
    finally:
        await gateway.stop()


async def _wait_for_workers(fleet: WorkerRegistry, may_draw: bool) -> None:
    console = Console(stderr=True)
    draws = may_draw and console.is_terminal
    with Progress(console=console, transient=True, disable=not draws) as progress:
        bars, quarters = {}, dict[str, int]()
        while not fleet.ready:
            await fleet.changed()
            for member in fleet.members:
                if member.state == WORKER_STATE_FAILED and not fleet.latest.opened:
                    raise DisaggError(member.error)
                done = 1.0 if member.state == WORKER_STATE_READY else member.progress
                if member.id not in bars:
                    bars[member.id] = progress.add_task(f"loading {member.id}", total=1)
                progress.update(bars[member.id], completed=done)
                if not draws and int(4 * done) > quarters.get(member.id, 0):
                    quarters[member.id] = int(4 * done)
                    log.info("loading %s: %.0f%%", member.id, 100 * done)
