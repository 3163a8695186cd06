"""KV transfer failures."""

from disagg.common.metrics import TransferFailure

# Either end gives up on a peer that has moved nothing for this long.
STALL_SECONDS = 30.0


class TransferError(Exception):
    """A KV transfer failed. What arrived must not be decoded from."""

    def __init__(self, reason: TransferFailure, message: str) -> None:
        super().__init__(message)
        self.reason = reason
