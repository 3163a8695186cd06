"""`disagg serve --watch-config`: how a ConfigMap or a second `ray up` resizes a running fleet."""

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


async def resize_with_the_file(
    fleet: WorkerRegistry, applied: ServeConfig, reread: Callable[[], ServeConfig]
) -> None:
    """Only a change in the file counts, so `disagg scale` stands until the next one."""
    complaint = ""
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
        if problem and problem != complaint:
            log.warning("the configuration file is not applied: %s", problem)
        complaint = problem
