"""The fleet's state, saved in Ray's key-value store so that the controller can restart."""

import asyncio

import ray
from ray.experimental import internal_kv

from disagg import __version__
from disagg.v1.controller_pb2 import (
    WORKER_STATE_DRAINING,
    WORKER_STATE_READY,
    Fleet,
    Member,
    Model,
    ModelFiles,
    WorkerState,
)

_STORE = "disagg"


class FleetState:
    def __init__(self) -> None:
        self.fleet = Fleet.FromString(_get("fleet"))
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
        _put("fleet", self.fleet.SerializeToString())
        self.announce()

    def announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


def save_new_fleet(model: Model, files: ModelFiles, settings_digest: bytes) -> None:
    """Stores the model for the controller. Ray would lose so large an argument with its owner."""
    save_model_files(0, files)
    _put("fleet", Fleet(release=__version__, models={0: model}).SerializeToString())
    _put("settings", settings_digest)


def saved_settings_digest() -> bytes:
    return _get("settings")


def save_model_files(generation: int, files: ModelFiles) -> None:
    _put(f"model-{generation}", files.SerializeToString())


def saved_model_files(generation: int) -> ModelFiles:
    """They are empty if the fleet has no such model."""
    return ModelFiles.FromString(_get(f"model-{generation}"))


def erase_model_files(generation: int) -> None:
    internal_kv._internal_kv_del(_key(f"model-{generation}"), namespace=_STORE)


def erase_fleet_state() -> None:
    internal_kv._internal_kv_del(_key(""), del_by_prefix=True, namespace=_STORE)


def _get(name: str) -> bytes:
    return internal_kv._internal_kv_get(_key(name), namespace=_STORE) or b""


def _put(name: str, value: bytes) -> None:
    internal_kv._internal_kv_put(_key(name), value, namespace=_STORE)


def _key(name: str) -> str:
    return f"{ray.get_runtime_context().namespace}/{name}"
