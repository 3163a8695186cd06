"""`disagg serve --watch-config`: resizes the fleet when its YAML file changes."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from disagg.common.errors import ConfigError
from disagg.common.rpc import CallError
from disagg.common.settings import ROLES, ServeConfig
from disagg.common.settings_file import read_settings
from disagg.gateway.routing.registry import WorkerRegistry
from disagg.v1.controller_pb2 import ScaleRequest

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
NOT_APPLIED = "the configuration file is not applied"
_NEEDS_RESTART = "only prefill and decode change without a restart"


async def resize_with_the_file(
    fleet: WorkerRegistry, applied: ServeConfig, file: Path, reread: Callable[[], ServeConfig]
) -> None:
    """Polls the file. Only changes count, so `disagg scale` holds until the file's next one. A save
    may be caught halfway or may fail, so a change must be read twice, and a lost key is none."""
    last_problem, previous = "", None
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            if not (keys := set(read_settings(file, ServeConfig.__dataclass_fields__))):
                raise ConfigError(f"{file} is empty")
            if (keys, latest := reread()) != previous:
                previous = keys, latest
                continue
            sizes = {r: latest.workers(r) for r in ROLES if latest.workers(r) != applied.workers(r)}
            if lost := [role for role in sizes if role not in keys]:
                raise ConfigError(f"{file} no longer sets {' or '.join(lost)}")
            if sizes:
                await fleet.command("Scale", ScaleRequest(**sizes))
            applied = replace(applied, prefill=latest.prefill, decode=latest.decode)
            problem = "" if latest == applied else _NEEDS_RESTART
        except (ConfigError, CallError) as error:
            problem = str(error)
        if problem and problem != last_problem:
            log.warning("%s: %s", NOT_APPLIED, problem)
        last_problem = problem
