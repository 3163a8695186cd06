from typing import Literal

Reason = Literal["corrupt", "mismatch", "refused", "stalled", "unreachable"]


class TransferError(Exception):
    """A hand-over failed. What arrived must not be decoded from."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
