"""Plans a rollout, which changes the served model, as pure functions of the fleet's state.

The new model's workers load beside the old ones. New requests then switch to them, and the old
workers leave as their requests end. A request never moves from one model to another.
"""

from collections.abc import Collection
from typing import NamedTuple

from disagg.cluster.resizing import Add, Fits, Retire, add, is_ready, staying_workers
from disagg.common.settings import Role
from disagg.v1.controller_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_FAILED, Fleet, Member

HOLD_SECONDS = 5.0  # a model stays held this long after a gateway's call
NO_ROOM = (
    "there is no room for a second decode worker, so the model cannot change without an outage. "
    "Add GPUs for one, or stop the service and start it with the new model"
)
# Decode workers first, since they can serve with no prefill worker.
_ROLES: tuple[Role, ...] = "decode", "prefill"


class Switch(NamedTuple):
    """New requests go to this model from now on."""

    generation: int


class Abandon(NamedTuple):
    reason: str


def is_loading(fleet: Fleet) -> bool:
    return fleet.rollout.generation > fleet.generation and not fleet.rollout.error


def can_begin(fleet: Fleet, fits: Fits) -> bool:
    """Whether a new model's first decode worker can get room while the served model goes on."""
    old = staying_workers(fleet, fleet.generation)
    leaving = [member for member in fleet.workers if member not in old]
    return fits("decode", [m.id for m in leaving + _dispensable(fleet, "decode", first=True)])


def next_loading_move(fleet: Fleet, fits: Fits) -> Add | Retire | Switch | Abandon | None:
    """The next move while a rollout is loading, or None until a worker's state changes.

    The new model gets all the workers that fit. If those are fewer than half of a role's, old
    workers make way for that half: for one decode worker, and for the rest once it has loaded.
    """
    generation = fleet.rollout.generation
    old, new = staying_workers(fleet, fleet.generation), staying_workers(fleet, generation)
    if failed := [member for member in new if member.state == WORKER_STATE_FAILED]:
        return Abandon(failed[0].error)
    if not _of(old, "decode"):
        return add(fleet, "decode", fleet.generation)
    if any(member.state == WORKER_STATE_DRAINING for member in fleet.workers):
        return None  # a smaller worker must not take the room that is being made
    first = not _of(new, "decode")
    for role in _ROLES:
        if len(_of(new, role)) < max(fleet.pools[role].wanted // 2, role == "decode"):
            if fits(role, ()):
                return add(fleet, role, generation)
            if victim := _victim(_dispensable(fleet, role, first), role, fits):
                return Retire(victim) if first or any(map(is_ready, new)) else None
            if first:  # an earlier model's workers will leave in the end
                return Abandon(NO_ROOM) if len(old + new) == len(fleet.workers) else None
    for role in _ROLES:
        if len(_of(new, role)) < fleet.pools[role].wanted and fits(role, ()):
            return add(fleet, role, generation)
    return Switch(generation) if all(map(is_ready, new)) else None


def next_to_leave(
    fleet: Fleet, held: Collection[int], busy: Collection[str], now: float
) -> Retire | None:
    """A worker to retire whose model is neither served nor loading. `busy` workers have requests.
    A model that gateways have `held` keeps one decode worker even when that is idle, for requests
    that fail over, or whose clients have paused."""
    current = {fleet.generation, fleet.rollout.generation if is_loading(fleet) else None}
    for generation in sorted(set(fleet.models) - current):
        workers = sorted(staying_workers(fleet, generation), key=is_ready)
        decoders = _of(workers, "decode")
        for member in workers:
            awaited = generation in held and decoders == [member]
            needed = member.role == "decode" and (awaited or member.id in busy)
            if not needed or now >= fleet.models[generation].deadline:
                return Retire(member.id)
    return None


def _dispensable(fleet: Fleet, role: Role, first: bool) -> list[Member]:
    """The served model's workers that may make way for a new one of this role: half of that role's,
    and for the `first` decode worker every prefill worker too. Any that are not ready go first."""
    old = sorted(staying_workers(fleet, fleet.generation), key=is_ready)
    own, kept = _of(old, role), (fleet.pools[role].wanted + 1) // 2
    return own[: max(0, len(own) - kept)] + (_of(old, "prefill") if first else [])


def _victim(dispensable: list[Member], role: Role, fits: Fits) -> str | None:
    """One of the fewest leading workers whose leaving makes room, if any do."""
    names = [member.id for member in dispensable]
    if alone := next((name for name in names if fits(role, [name])), None):
        return alone
    return next((names[n] for n in range(1, len(names)) if fits(role, names[: n + 1])), None)


def _of(members: list[Member], role: Role) -> list[Member]:
    return [member for member in members if member.role == role]
