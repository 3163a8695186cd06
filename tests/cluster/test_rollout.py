"""A change of model, played out on a fleet's state with no Ray."""

import random
from itertools import product

import pytest

from disagg.cluster.resizing import Add, Retire, heirs_of, next_move
from disagg.cluster.rollout import (
    NO_ROOM,
    Abandon,
    Switch,
    can_begin,
    is_loading,
    next_loading_move,
    next_to_leave,
)
from disagg.common.settings import ROLES
from disagg.v1.controller_pb2 import WORKER_STATE_DRAINING as DRAINING
from disagg.v1.controller_pb2 import WORKER_STATE_FAILED as FAILED
from disagg.v1.controller_pb2 import WORKER_STATE_READY as READY
from disagg.v1.controller_pb2 import WORKER_STATE_STARTING as STARTING
from disagg.v1.controller_pb2 import Fleet, Rollout


class Cluster:
    """`gpus` is one number for both roles, or one for each role's pool."""

    def __init__(self, prefill, decode, gpus, ranks=(1, 1), seed=0):
        sizes = dict(prefill=dict(wanted=prefill), decode=dict(wanted=decode))
        self.fleet, self.gpus = Fleet(pools=sizes, models={0: {}}), gpus
        self.ranks, self.rng = dict(zip(ROLES, ranks, strict=True)), random.Random(seed)
        self.held, self.busy, self.now, self.broken = set(), set(), 0, set()
        list(self.settle())

    def fits(self, role, without):
        roles = [role, *(m.role for m in self.fleet.workers if m.id not in without)]
        if isinstance(self.gpus, int):
            return sum(map(self.ranks.get, roles)) <= self.gpus
        return roles.count(role) * self.ranks[role] <= self.gpus[ROLES.index(role)]

    def begin(self):
        generation = self.fleet.rollout.generation + 1
        self.fleet.rollout.CopyFrom(Rollout(generation=generation))
        self.fleet.models[generation].source = "new"

    def act(self):
        fleet = self.fleet
        for _ in range(99):
            plan = next_loading_move if is_loading(fleet) else next_move
            match next_to_leave(fleet, self.held, self.busy, self.now) or plan(fleet, self.fits):
                case None:
                    return
                case Add() as move:
                    assert move.generation == fleet.generation or self.fits(move.role, ())
                    fleet.workers.add(**move._asdict(), state=STARTING)
                case Retire(name):
                    next(m for m in fleet.workers if m.id == name).state = DRAINING
                case Switch(generation):
                    fleet.models[fleet.generation].deadline = self.now + 100
                    fleet.generation = generation
                case Abandon(reason):
                    fleet.rollout.error = reason
        pytest.fail("it never stops moving")

    def let_one_finish(self):
        if moving := [m for m in self.fleet.workers if m.state in (STARTING, DRAINING)]:
            if (member := self.rng.choice(moving)).state == DRAINING:
                self.fleet.workers.remove(member)
            elif member.generation in self.broken:
                member.state, member.error = FAILED, "no such tensor"
            else:
                member.state = READY
        return bool(moving)

    def settle(self):
        """Yields after each change."""
        self.act()
        while self.let_one_finish():
            self.act()
            yield

    def ready(self, generation):
        ready = [m for m in self.fleet.workers if m.state == READY and m.generation == generation]
        return tuple(sum(m.role == role for m in ready) for role in ROLES)


def fleets():
    """With no GPU to spare and with some, in one pool and in two, and with roles of two sizes."""
    for prefill, decode, spare, ranks in product(
        (0, 1, 4), (1, 2, 3, 6), (0, 2, 99), ((1, 1), (1, 2), (2, 1))
    ):
        own = prefill * ranks[0], decode * ranks[1]
        for gpus in (sum(own) + spare, (own[0] + spare, own[1] + spare)):
            yield Cluster(prefill, decode, gpus, ranks), (prefill, decode), spare


def test_a_decode_worker_of_the_served_model_is_ready_throughout():
    for cluster, sizes, spare in fleets():
        if not can_begin(cluster.fleet, cluster.fits):
            assert sizes[1] == 1 and not spare
            continue
        cluster.begin()
        for _ in cluster.settle():
            ready = cluster.ready(cluster.fleet.generation)
            assert ready == sizes if spare == 99 else ready[1] >= max(1, sizes[1] // 2)
        assert cluster.ready(1) == sizes and len(cluster.fleet.workers) == sum(sizes)


def test_a_model_that_cannot_load_leaves_the_fleet_as_it_was():
    for cluster, sizes, spare in fleets():
        refused = not can_begin(cluster.fleet, cluster.fits)
        cluster.broken = {1}
        cluster.begin()
        for _ in cluster.settle():
            assert cluster.ready(0)[1] >= max(1, sizes[1] - (not spare))
        assert cluster.fleet.rollout.error == (NO_ROOM if refused else "no such tensor")
        assert cluster.ready(0) == sizes and len(cluster.fleet.workers) == sum(sizes)


@pytest.mark.parametrize(("gpus", "can"), [(2, True), ((1, 1), False), ((1, 2), True)])
def test_a_lone_decode_worker_needs_a_spare_gpu_or_the_prefill_workers(gpus, can):
    cluster = Cluster(1, 1, gpus)
    assert can_begin(cluster.fleet, cluster.fits) == can


def test_old_workers_stay_for_their_requests_until_the_deadline():
    cluster = Cluster(1, 3, 99)
    cluster.held, cluster.busy = {0}, {"decode-0", "decode-1"}

    def left():
        list(cluster.settle())
        return [m.id for m in cluster.fleet.workers if m.generation == 0]

    cluster.begin()
    assert left() == ["decode-0", "decode-1"] and cluster.ready(1) == (1, 3)
    assert not heirs_of(cluster.fleet, cluster.fleet.workers[0])
    cluster.busy = set()
    assert left() == ["decode-1"]  # a paused request may come back to it
    cluster.now = 100
    assert not left()


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_rollouts_failures_and_resizes_settles_on_one_model(seed):
    cluster = Cluster(1, 2, 5, seed=seed)
    fleet, rng = cluster.fleet, cluster.rng
    for _ in range(300):
        match rng.randrange(12):
            case 0 if can_begin(fleet, cluster.fits):
                cluster.begin()
                cluster.broken |= {fleet.rollout.generation} if rng.random() < 0.3 else set()
            case 1:
                cluster.held = set(rng.sample(list(fleet.models), 1))
            case 2:
                rng.choice(fleet.workers).state = DRAINING  # its node is leaving
            case 3:
                fleet.pools[rng.choice(ROLES)].wanted = rng.randint(1, 2)
            case _:
                cluster.let_one_finish()
        cluster.act()
    cluster.held = set()
    list(cluster.settle())
    wanted = tuple(fleet.pools[role].wanted for role in ROLES)
    assert cluster.ready(fleet.generation) == wanted and len(fleet.workers) == sum(wanted)
    assert not is_loading(fleet) and fleet.generation not in cluster.broken
