"""Graceful shutdown on SIGINT and SIGTERM."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Iterator

SIGNALS = signal.SIGINT, signal.SIGTERM


def cancel_on_signals() -> list[int]:
    """Makes each signal cancel the current task: the first starts its drain, a second ends it.
    Returns a list that gets their numbers."""
    task, received = asyncio.current_task(), list[int]()

    def cancel(number: int) -> None:
        assert task
        received.append(number)
        task.cancel()

    for number in SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, cancel, number)
    return received


@contextlib.contextmanager
def no_signal_lost() -> Iterator[None]:
    """Raises KeyboardInterrupt at the end of a block that ran on after a signal. Python drops what
    a handler raises inside a destructor or a fork hook, and Ray's start-up has many."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with open(reader, "rb", 0) as received, open(writer, "wb", 0):
        before = signal.set_wakeup_fd(writer)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
        if set(received.read() or b"") & set(SIGNALS):
            raise KeyboardInterrupt
