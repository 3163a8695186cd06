"""The controller's decisions, with no Ray."""

import random

import pytest

from disagg.cluster.autoscaling import Autoscaler, decode_load, prefill_load
from disagg.cluster.resizing import Add, heirs_of, next_move
from disagg.common.settings import ROLES
from disagg.v1.controller_pb2 import WORKER_STATE_DRAINING as DRAINING
from disagg.v1.controller_pb2 import WORKER_STATE_READY as READY
from disagg.v1.controller_pb2 import WORKER_STATE_STARTING as STARTING
from disagg.v1.controller_pb2 import Fleet, Member
from disagg.v1.worker_pb2 import WorkerStatus


def act(fleet, room):
    for _ in range(50):
        move = next_move(fleet, lambda *_: len(fleet.workers) < room)
        if move is None:
            return
        named = [member for member in fleet.workers if member.id == move.id]
        if isinstance(move, Add):
            assert not named
            fleet.workers.add(id=move.id, role=move.role, state=STARTING)
        else:
            named[0].state = DRAINING
    pytest.fail("it never stops moving")


def let_one_finish(fleet, rng):
    """False if no worker was starting or draining."""
    if busy := [member for member in fleet.workers if member.state != READY]:
        if (member := rng.choice(busy)).state == DRAINING:
            fleet.workers.remove(member)
        else:
            member.state = READY
    return bool(busy)


def settle(fleet, room, rng):
    """Yields after each change."""
    act(fleet, room)
    while let_one_finish(fleet, rng):
        yield
        act(fleet, room)
        yield


def ready(fleet, role):
    return sum(member.role == role and member.state == READY for member in fleet.workers)


def sized(prefill, decode):
    fleet = Fleet(pools=dict(prefill=dict(wanted=prefill), decode=dict(wanted=decode)))
    list(settle(fleet, 99, random.Random(0)))
    return fleet


@pytest.mark.parametrize("room", [5, 99], ids=["full GPUs", "room for more"])
def test_a_restart_takes_at_most_one_worker_away_and_none_if_there_is_room(room):
    fleet = sized(2, 3)
    for member in fleet.workers:
        member.outdated = True
    for _ in settle(fleet, room, random.Random(0)):
        assert ready(fleet, "prefill") + ready(fleet, "decode") >= (4 if room == 5 else 5)
        assert len(fleet.workers) <= 6
    assert not any(member.outdated for member in fleet.workers)
    assert (ready(fleet, "prefill"), ready(fleet, "decode")) == (2, 3)


def test_scaling_down_takes_a_worker_that_is_not_ready_and_then_the_newest():
    fleet = sized(0, 4)
    fleet.workers[0].state = STARTING
    fleet.pools["decode"].wanted = 2
    act(fleet, 99)
    assert [member.state for member in fleet.workers] == [DRAINING, READY, READY, DRAINING]


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_commands_and_deaths_settles_as_last_asked(seed):
    rng, fleet = random.Random(seed), sized(1, 1)
    for _ in range(200):
        match rng.randrange(8):
            case 0:
                fleet.pools[rng.choice(ROLES)].wanted = rng.randint(1, 4)
            case 1:
                for member in fleet.workers:
                    member.outdated = True
            case 2 if (member := rng.choice(fleet.workers)).state == READY:
                member.state = STARTING
            case _:
                let_one_finish(fleet, rng)
        act(fleet, 6)
    list(settle(fleet, 6, rng))
    assert not any(member.outdated for member in fleet.workers)
    assert all(ready(fleet, role) == fleet.pools[role].wanted for role in ROLES)


def test_loads():
    def status(pages=0, slots=0, **others):
        return WorkerStatus(pages=10, slots=4, pages_in_use=pages, slots_in_use=slots, **others)

    assert decode_load([status(5, 1), status(1, 1), status(6, 1, requests_waiting=1)]) == 1.75
    assert prefill_load([status(queued_tokens=300), status(queued_tokens=100)], 100) == 2


@pytest.mark.parametrize(
    ("loads", "workers", "least", "advice"),
    [
        ([9, 9], 1, 1, 1),  # too soon to say
        ([0, 0, 2], 1, 1, 1),  # a blip
        ([1.7] * 3, 2, 1, 3),
        ([9] * 3, 3, 1, 3),  # at its most
        ([0] * 17, 2, 1, 2),
        ([0.4] * 18, 2, 1, 1),
        ([0.7] * 18, 2, 1, 2),  # one worker would be nearly full
        ([0] * 15 + [1] * 3, 2, 1, 2),  # the load is back
        ([0] * 18, 2, 2, 2),
        ([0] * 18, 1, 0, 0),
        ([0.01] * 18, 1, 0, 1),
        ([1] * 3, 0, 0, 1),
    ],
)
def test_autoscaling(loads, workers, least, advice):
    scaler = Autoscaler(most=3, window=3)
    assert [scaler.advise(load, workers, least) for load in loads][-1] == advice


def test_heirs_are_ready_workers_of_the_same_role_that_are_staying():
    def member(name, **fields):
        endpoint = dict(address=name, group_addresses=[f"{name}/1"] * (name == "decode-2"))
        fields = dict(state=READY) | fields
        return Member(id=name, role=name.partition("-")[0], endpoint=endpoint, **fields)

    leaving = member("decode-0")
    workers = [leaving, member("decode-3", state=DRAINING)]
    for added, heirs in [
        (member("prefill-0"), ["prefill-0"]),
        (member("decode-1", outdated=True), ["decode-1"]),
        (member("decode-2"), ["decode-2", "decode-2/1"]),
    ]:
        workers.append(added)
        assert heirs_of(Fleet(workers=workers), leaving) == heirs
