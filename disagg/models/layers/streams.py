"""Further CUDA streams, on which a graph runs what does not depend on the kernels beside it."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

R = TypeVar("R")


def concurrently(launch: Callable[[], R], device: torch.device, stream: int = 0) -> Callable[[], R]:
    """Launches kernels beside those that follow, and returns a function that joins them and gives
    their result. Until then, the caller must not change the tensors that they read. Calls that name
    the same `stream` run in turn.

    Outside a graph the host could not keep two streams busy, so there it is a plain call.
    """
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        result = launch()
        return lambda: result
    main, second = torch.cuda.current_stream(), _stream(device, stream)
    second.wait_stream(main)
    with torch.cuda.stream(second):
        result = launch()
    done = second.record_event()

    def join(inputs: object = launch) -> R:  # held, or the allocator would reuse their memory
        main.wait_event(done)
        return result

    return join


@cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
