import asyncio
import contextlib
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

SIGNALS = signal.SIGINT, signal.SIGTERM

_Service = TypeVar("_Service")


async def until_signalled(
    service: contextlib.AbstractAsyncContextManager[_Service],
    work: Callable[[_Service], Coroutine[Any, Any, Any]],
) -> Any:
    """A first signal starts the drain; a second cancels it."""
    task = asyncio.current_task()
    assert task
    for number in SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with service as running:
        return await work(running)
