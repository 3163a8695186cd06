from disagg.metrics import TransferFailure


class TransferError(Exception):
    """A hand-over failed. What arrived must not be decoded from."""

    def __init__(self, reason: TransferFailure, message: str) -> None:
        super().__init__(message)
        self.reason = reason
