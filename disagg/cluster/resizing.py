"""Plans scaling and rolling restarts, as a pure function of the fleet's state."""

from collections.abc import Callable, Collection
from itertools import count
from typing import NamedTuple, cast

from disagg.common.settings import ROLES, Role
from disagg.v1.controller_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_READY, Fleet, Member

# Whether one more worker of a role has room, once the workers with these ids are gone.
Fits = Callable[[Role, Collection[str]], bool]


class Add(NamedTuple):
    id: str
    role: str
    generation: int


class Retire(NamedTuple):
    id: str


def next_move(fleet: Fleet, fits: Fits) -> Add | Retire | None:
    """The served model's worker to add or retire next, or None until a worker's state changes. A
    rolling restart starts each new worker before it retires an old one if there is room for one
    more, and after it if not."""
    staying = staying_workers(fleet, fleet.generation)
    # Another model's workers will leave, and what does not fit beside them waits for that.
    alone = all(member.generation == fleet.generation for member in fleet.workers)
    for role in ROLES:
        pool = [member for member in staying if member.role == role]
        surplus = len(pool) - fleet.pools[role].wanted
        if surplus < 0 and (alone or fits(role, ())):
            return add(fleet, role, fleet.generation)
        replacing = any(m.outdated for m in pool) and not _fresh_are_ready(pool)
        if surplus > replacing:
            return Retire(min(reversed(pool), key=lambda m: (is_ready(m), not m.outdated)).id)
    outdated = [member for member in staying if member.outdated]
    if outdated and len(staying) == len(fleet.workers) and _fresh_are_ready(staying):
        first = min(outdated, key=is_ready)
        has_room = fits(cast(Role, first.role), ())
        return add(fleet, first.role, fleet.generation) if has_room else Retire(first.id)
    return None


def staying_workers(fleet: Fleet, generation: int) -> list[Member]:
    """A model's workers that are not draining."""
    own = (member for member in fleet.workers if member.generation == generation)
    return [member for member in own if member.state != WORKER_STATE_DRAINING]


def add(fleet: Fleet, role: str, generation: int) -> Add:
    """The move that adds a worker under the first free id."""
    taken = {member.id for member in fleet.workers}
    name = next(name for n in count() if (name := f"{role}-{n}") not in taken)
    return Add(name, role, generation)


def _fresh_are_ready(members: list[Member]) -> bool:
    return all(is_ready(member) for member in members if not member.outdated)


def is_ready(member: Member) -> bool:
    return member.state == WORKER_STATE_READY


def heirs_of(fleet: Fleet, leaving: Member) -> list[str]:
    """The addresses of the groups that take over a worker's cached conversations: those of its
    role if there are any, and of those the ones that are not about to be replaced."""
    if leaving.generation != fleet.generation:  # no conversation will come back to its model
        return []
    peers = staying_workers(fleet, leaving.generation)
    ready = [m for m in peers if is_ready(m) and m.id != leaving.id]
    ready = [m for m in ready if m.role == leaving.role] or ready
    ready = [m for m in ready if not m.outdated] or ready
    return [a for m in ready for a in (m.endpoint.address, *m.endpoint.group_addresses)]
