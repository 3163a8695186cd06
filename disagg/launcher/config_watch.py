"""`disagg serve --watch-config`: resizes the fleet when its YAML file changes."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from disagg.common.errors import ConfigError
from disagg.common.rpc import CallError
from disagg.common.settings import ROLES, ServeConfig
from disagg.gateway.routing.registry import WorkerRegistry
from disagg.v1.controller_pb2 import ScaleRequest

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
NOT_APPLIED = "the configuration file is not applied"


async def resize_with_the_file(
    fleet: WorkerRegistry, applied: ServeConfig, reread: Callable[[], ServeConfig]
) -> None:
    """Polls the file. Only changes count, so `disagg scale` holds until the file's next one."""
    last_problem = ""
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            latest = reread()
            sizes = {r: latest.workers(r) for r in ROLES if latest.workers(r) != applied.workers(r)}
            if sizes:
                await fleet.command("Scale", ScaleRequest(**sizes))
                applied = replace(applied, prefill=latest.prefill, decode=latest.decode)
            problem = (
                "" if latest == applied else "only prefill and decode change without a restart"
            )
        except (ConfigError, CallError) as error:
            problem = str(error)
        if problem and problem != last_problem:
            log.warning("%s: %s", NOT_APPLIED, problem)
        last_problem = problem
