"""The transport interface: reads a peer's KV cache without the peer's engine taking part."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from disagg.common.metrics import Transport
from disagg.kv_transfer.copier import WriteGuard
from disagg_kernels.copy import Runs


class Source(Protocol):
    transport: Transport
    threads: ThreadPoolExecutor  # for what `begin` leaves
    lanes: int  # copies that one KV transfer may run at once
    by_layer: bool  # whether it is slow enough to be worth starting during the last chunk

    @property
    def broken(self) -> bool:
        """Whether it can copy nothing more, so that the next KV transfer must open another."""

    def split(self, runs: Runs) -> list[Runs]:
        """Divides byte ranges into copies."""

    def begin(self, runs: Runs, guard: WriteGuard) -> Callable[[], None] | None:
        """Starts a copy. Returns any blocking remainder, which may raise TransferError."""

    def close(self) -> None:
        """Closes the transport, blocking. Every WriteGuard of its copies is already closed."""


def divide(runs: Runs, costs: np.ndarray, step: int) -> list[Runs]:
    """Begins another copy each time the runs' `costs` have added up to a multiple of `step`."""
    cuts = np.flatnonzero(np.diff((costs.cumsum() - costs) // step)) + 1
    return [Runs(*share) for share in zip(*(np.split(x, cuts) for x in runs), strict=True)]
