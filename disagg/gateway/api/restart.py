"""POST /restart, and what /status says of a rollout."""

from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field

from disagg.gateway.api.body import parse_body
from disagg.gateway.api.reading import read_request
from disagg.gateway.core import GatewayCore
from disagg.v1.controller_pb2 import Fleet, RestartRequest

GRACE_SECONDS = 3600
FIND_SECONDS = 120  # the controller may have to download a new model's tokenizer


class RestartBody(BaseModel, strict=True, extra="forbid"):
    """The body of POST /restart, which may be left out."""

    model: str = Field("", min_length=1, max_length=4096)
    revision: str = Field("", min_length=1, max_length=256)
    grace_seconds: int = Field(GRACE_SECONDS, ge=0, lt=1 << 32)


async def start_restart(core: GatewayCore, request: web.Request) -> None:
    body = await read_request(core, request, lambda data: parse_body(RestartBody, data or b"{}"))
    message = RestartRequest(**body.model_dump())
    if body.model or body.revision:
        await core.fleet.command("Restart", message, FIND_SECONDS)
    else:
        await core.fleet.command("Restart", message)


def rollout_status(fleet: Fleet) -> dict[str, Any] | None:
    """The latest rollout, if there has been one."""
    rollout = fleet.rollout
    if not rollout.generation:
        return None
    if rollout.error:
        state = "failed"
    elif rollout.generation != fleet.generation:
        state = "loading"
    else:
        state = "finishing" if len(fleet.models) > 1 else "done"
    facts = dict(generation=rollout.generation, model=rollout.source)
    return facts | dict(state=state, error=rollout.error or None)
