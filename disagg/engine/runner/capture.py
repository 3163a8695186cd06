"""Captures kernels into one CUDA graph, or into several that follow each other."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Self

import torch
from torch import Tensor

from disagg.models.layers.streams import join_all


class Capture(ExitStack):
    """Unlike `torch.cuda.graph`, it does not collect garbage and free memory before each graph,
    which would take most of a start-up that captures hundreds."""

    def __init__(self, pool: "torch.cuda._POOL_HANDLE") -> None:
        super().__init__()
        self._pool, self.graphs = pool, list[torch.cuda.CUDAGraph]()

    def __enter__(self) -> Self:
        torch.cuda.synchronize()
        if gc.isenabled():  # destroying an earlier engine's graph would spoil the capture
            gc.disable()
            self.callback(gc.enable)
        self.enter_context(torch.cuda.stream(_stream()))
        self._begin()
        self.callback(self._end)
        # Or an unjoined stream's error would hide the first, such as running out of memory.
        self.push(lambda failure, *_: join_all() if failure else None)
        return self

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ends a graph, and afterwards begins the next."""
        self._end()
        try:
            yield
        finally:
            self._begin()

    def _begin(self) -> None:
        self.graphs.append(torch.cuda.CUDAGraph())
        self.graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        with warnings.catch_warnings():  # a model without recurrent state has nothing to commit
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self.graphs[-1].capture_end()


def borrowed(x: Tensor) -> Tensor:
    """A view that does not own its memory, so that later layers and other sizes can reuse it. The
    graphs' pool keeps that memory for as long as they live."""
    if not x.numel():
        return x.new_empty(x.shape)
    storage = x.untyped_storage()
    described = dict(data=(storage.data_ptr(), False), shape=(storage.nbytes(),), typestr="|u1")
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described | {"version": 2}))
    return memory.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


@cache
def _stream() -> torch.cuda.Stream:
    """One for all graphs, since memory is reused only within a stream."""
    return torch.cuda.Stream()
