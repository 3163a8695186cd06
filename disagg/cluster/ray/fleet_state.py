"""The fleet's state, saved in Ray's key-value store so that the controller can restart."""

import asyncio

import ray
from ray.experimental import internal_kv

from disagg.v1.controller_pb2 import (
    WORKER_STATE_DRAINING,
    WORKER_STATE_READY,
    Fleet,
    Member,
    ModelFiles,
    WorkerState,
)

_STORE, _MODEL = "disagg", "/model"


class FleetState:
    def __init__(self) -> None:
        self.fleet = Fleet.FromString(internal_kv._internal_kv_get(_key(), namespace=_STORE) or b"")
        self.changed = asyncio.Event()  # set once, and then replaced

    def set_state(self, member: Member, state: WorkerState, error: str = "") -> None:
        member.state, member.error = state, error
        if all(worker.state == WORKER_STATE_READY for worker in self.fleet.workers):
            self.fleet.opened = True
        if state not in (WORKER_STATE_READY, WORKER_STATE_DRAINING):
            member.ClearField("endpoint")
        self.save()

    def save(self) -> None:
        """Saves and announces a change. Call it first, so that no unlisted worker can exist."""
        self.fleet.version += 1
        internal_kv._internal_kv_put(_key(), self.fleet.SerializeToString(), namespace=_STORE)
        self.announce()

    def announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


def save_model_files(files: ModelFiles) -> None:
    """Stores the files for the controller. Ray would lose so large an argument with its owner."""
    internal_kv._internal_kv_put(_key() + _MODEL, files.SerializeToString(), namespace=_STORE)


def saved_model_files() -> ModelFiles:
    return ModelFiles.FromString(internal_kv._internal_kv_get(_key() + _MODEL, namespace=_STORE))


def erase_fleet_state() -> None:
    for key in (_key(), _key() + _MODEL):
        internal_kv._internal_kv_del(key, namespace=_STORE)


def _key() -> str:
    return ray.get_runtime_context().namespace
