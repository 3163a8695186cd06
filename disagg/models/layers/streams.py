"""Further CUDA streams, on which a graph runs what does not depend on the kernels beside it."""

from collections.abc import Callable
from typing import TypeVar

import torch

R = TypeVar("R")
_streams: dict[tuple[torch.device, int], torch.cuda.Stream] = {}


def concurrently(launch: Callable[[], R], device: torch.device, stream: int = 0) -> Callable[[], R]:
    """Launches kernels beside those that follow, and returns a function that joins them and gives
    their result. Until then, the caller must not change the tensors that they read. Calls that name
    the same `stream` run in turn.

    Outside a graph the host could not keep two streams busy, so there it is a plain call.
    """
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        result = launch()
        return lambda: result
    if (device, stream) not in _streams:
        _streams[device, stream] = torch.cuda.Stream(device)
    main, second = torch.cuda.current_stream(), _streams[device, stream]
    second.wait_stream(main)
    with torch.cuda.stream(second):
        result = launch()
    done = second.record_event()

    def join(inputs: object = launch) -> R:  # held, or the allocator would reuse their memory
        main.wait_event(done)
        return result

    return join


def join_all() -> None:
    """Joins the streams that are part of the current capture, which cannot end until they are."""
    main = torch.cuda.current_stream()
    for second in _streams.values():
        with torch.cuda.stream(second):
            if torch.cuda.is_current_stream_capturing():
                main.wait_stream(second)
