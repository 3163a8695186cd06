"""CUDA graphs on a CPU. A capture records PyTorch's operations and the kernels' with their very
tensors, and a replay runs them again into those, so it sees no Python that ran in between."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from disagg.engine.runner import piecewise_graphs
from disagg_kernels.operation import Operation


class Recording(TorchDispatchMode):
    current = None

    def __init__(self, pool):
        super().__init__()
        self.graphs = []

    def __enter__(self):
        self._begin()
        Recording.current = self
        return super().__enter__()

    def __exit__(self, *error):
        Recording.current = None
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return self.record(function, args, kwargs or {})

    def record(self, function, args, kwargs):
        with _disable_current_modes():
            result = function(*args, **kwargs)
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
        for old, new in zip(
            tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True
        ):
            if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                old.copy_(new)


def emulate_graphs(monkeypatch):
    """Before the model is built. A reference kernel reads its inputs, so it is recorded whole."""
    bind = Operation.on

    def on(op, backend):
        run = bind(op, backend)
        return lambda *args, **kwargs: (
            Recording.current.record(run, args, kwargs)
            if Recording.current
            else run(*args, **kwargs)
        )

    monkeypatch.setattr(Operation, "on", on)
    monkeypatch.setattr(piecewise_graphs, "Capture", Recording)
    monkeypatch.setattr(piecewise_graphs, "_borrowed", lambda x: x)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
