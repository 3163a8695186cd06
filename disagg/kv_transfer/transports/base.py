"""What a transport is: a way to read a peer's pool without the peer's engine taking part."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from disagg.common.metrics import Transport
from disagg.kv_transfer.copier import WriteGuard
from disagg_kernels.copy import Runs


class Source(Protocol):
    transport: Transport
    threads: ThreadPoolExecutor  # for what `begin` leaves
    lanes: int  # copies that one KV transfer may run at once
    by_layer: bool  # whether it is slow enough to be worth starting during the last chunk

    def split(self, runs: Runs) -> list[Runs]:
        """Into the share of each copy."""

    def begin(self, runs: Runs, guard: WriteGuard) -> Callable[[], None] | None:
        """Does what of a copy takes no time. Gives the rest, which blocks, and may raise
        TransferError."""

    def close(self) -> None:
        """Blocks. No landing of a copy is open any more."""
