"""Graceful shutdown on SIGINT and SIGTERM."""

import asyncio
import signal

SIGNALS = signal.SIGINT, signal.SIGTERM


def cancel_on_signals() -> None:
    """Makes each signal cancel the current task: the first starts its drain, a second ends it."""
    task = asyncio.current_task()
    assert task
    for number in SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
