"""CUDA graphs on a CPU. A capture records PyTorch's operations, the kernels and the collectives
with their very tensors. A replay runs them again into those, and sees no Python that ran between.
"""

import threading
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from disagg.distributed.collectives import Axis
from disagg.engine.runner import cuda_graphs, piecewise_graphs, prompt_graphs
from disagg.engine.startup import builder
from disagg_kernels.batch import Sequences
from disagg_kernels.operation import Operation

COLLECTIVES = (
    "sum",
    "all_gather",
    "reduce_scatter",
    "gather_columns",
    "broadcast",
    "send",
    "receive",
)
# Ranks may be threads.
_thread = threading.local()


class Recording(TorchDispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.graphs = []

    def __enter__(self):
        self._begin()
        _thread.recording = self
        return super().__enter__()

    def __exit__(self, *error):
        _thread.recording = None
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph reads a tensor"
        return self.record(function, args, kwargs or {})

    def record(self, function, args, kwargs):
        _thread.recording = None
        with _disable_current_modes():
            result = function(*args, **kwargs)
        _thread.recording = self
        self._calls.append((function, args, kwargs, result))
        return result

    @contextmanager
    def paused(self):
        yield
        self._begin()

    def _begin(self):
        calls = self._calls = []
        self.graphs.append(SimpleNamespace(replay=lambda: _replay(calls)))


def _replay(calls):
    for function, args, kwargs, result in calls:
        again = function(*args, **kwargs)
        for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
            if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                old.copy_(new)


def _whole(function):
    """It is recorded as one call."""

    def call(*args, **kwargs):
        recording = getattr(_thread, "recording", None)
        return recording.record(function, args, kwargs) if recording else function(*args, **kwargs)

    return call


def _with_lengths(kernel):
    """A reference kernel reads on the host the lengths that a GPU's reads on the device."""

    def read(spans):
        return replace(spans, cached=tuple(spans.positions[spans.starts[:-1]].tolist()))

    return lambda *args, **kwargs: kernel(*tree_map_only(Sequences, read, args), **kwargs)


def emulate_graphs(monkeypatch):
    """Engines that are started from now on capture graphs, as on a GPU."""
    bind = Operation.on
    monkeypatch.setattr(Operation, "on", lambda op, on: _whole(_with_lengths(bind(op, on))))
    for name in COLLECTIVES:
        monkeypatch.setattr(Axis, name, _whole(getattr(Axis, name)))
    monkeypatch.setattr(Axis, "begin_all_gather", lambda axis, x: axis.all_gather(x).clone)
    for module in (cuda_graphs, piecewise_graphs, prompt_graphs):
        monkeypatch.setattr(module, "Capture", Recording)
        monkeypatch.setattr(module, "borrowed", lambda x: x)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(builder, "_can_capture", lambda model: True)
