"""Plans scaling and rolling restarts, as a pure function of the fleet's state."""

from itertools import count
from typing import NamedTuple

from disagg.common.settings import ROLES
from disagg.v1.controller_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_READY, Fleet, Member


class Add(NamedTuple):
    id: str
    role: str


class Retire(NamedTuple):
    id: str


def next_move(fleet: Fleet, has_room: bool) -> Add | Retire | None:
    """The worker to add or retire next, or None until a worker's state changes. A rolling restart
    starts each new worker before it retires an old one if there is room for one more, and after it
    if not."""
    staying = [m for m in fleet.workers if m.state != WORKER_STATE_DRAINING]
    for role in ROLES:
        pool = [member for member in staying if member.role == role]
        surplus = len(pool) - fleet.pools[role].wanted
        if surplus < 0:
            return _add(fleet, role)
        replacing = any(m.outdated for m in pool) and not _fresh_are_ready(pool)
        if surplus > replacing:
            return Retire(min(reversed(pool), key=lambda m: (_ready(m), not m.outdated)).id)
    outdated = [member for member in staying if member.outdated]
    if outdated and len(staying) == len(fleet.workers) and _fresh_are_ready(staying):
        first = min(outdated, key=_ready)
        return _add(fleet, first.role) if has_room else Retire(first.id)
    return None


def _add(fleet: Fleet, role: str) -> Add:
    taken = {member.id for member in fleet.workers}
    return Add(next(name for n in count() if (name := f"{role}-{n}") not in taken), role)


def _fresh_are_ready(members: list[Member]) -> bool:
    return all(_ready(member) for member in members if not member.outdated)


def _ready(member: Member) -> bool:
    return member.state == WORKER_STATE_READY


def heirs_of(fleet: Fleet, leaving: Member) -> list[str]:
    """The addresses of the groups that take over a worker's cached conversations: those of its
    role if there are any, and of those the ones that are not about to be replaced."""
    ready = [m for m in fleet.workers if m.state == WORKER_STATE_READY and m.id != leaving.id]
    ready = [m for m in ready if m.role == leaving.role] or ready
    ready = [m for m in ready if not m.outdated] or ready
    return [a for m in ready for a in (m.endpoint.address, *m.endpoint.group_addresses)]
