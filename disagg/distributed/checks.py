"""Start-up check of a worker's collectives: each against a known answer, and its bandwidth."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from disagg.common.errors import DisaggError
from disagg.distributed.collectives import Axis

_TIMED_BYTES = {"cuda": 16 << 20, "cpu": 64 << 10}
_COLUMNS = 64

# Runs a collective on this rank's x, given every rank's. Returns its result and the right one.
Check = Callable[[Axis, Tensor, Tensor], tuple[Tensor, Tensor]]


def _pass_on(axis: Axis, x: Tensor, every: Tensor) -> tuple[Tensor, Tensor]:
    arrived = x.clone()
    if axis.rank:
        axis.receive(arrived, axis.rank - 1)
    if axis.rank < axis.size - 1:
        axis.send(x, axis.rank + 1)
    return arrived, every[max(axis.rank - 1, 0)]


_CHECKS: dict[str, Check] = {
    "all-reduce": lambda a, x, every: (a.sum(x), every.sum(0)),
    "all-gather": lambda a, x, every: (a.all_gather(x), every.flatten(0, 1)),
    "async all-gather": lambda a, x, every: (a.begin_all_gather(x)(), every.flatten(0, 1)),
    "reduce-scatter": lambda a, x, every: (a.reduce_scatter(x), every.sum(0)[a.rank, None]),
    "all-to-all": lambda a, x, every: (
        a.all_to_all(x, [1] * a.size, [1] * a.size),
        every[:, a.rank],
    ),
    "gather": lambda a, x, every: (
        a.gather_columns(x),
        x[:, :0] if a.rank else torch.cat(list(every), 1),
    ),
    "broadcast": lambda a, x, every: (a.broadcast(x, a.size - 1), every[-1]),
    "send": _pass_on,
}
USED = {
    "tensor": ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "gather", "broadcast"),
    "data": ("async all-gather", "reduce-scatter"),
    "pipeline": ("send", "broadcast", "all-reduce"),
}


def check_collectives(name: str, axis: Axis, device: torch.device) -> None:
    """Raises unless each collective that this axis uses gives the exact answer, in both dtypes."""
    numbers = torch.arange(axis.size * axis.size * _COLUMNS, device=device)
    # Small whole numbers, whose sums are exact in bf16 on up to 128 ranks.
    values = (numbers * numbers % 251 % 3).view(axis.size, axis.size, _COLUMNS)
    for kind in USED[name]:
        for every in (values.float(), values.bfloat16()):
            if not torch.equal(*_CHECKS[kind](axis, every[axis.rank].clone(), every)):
                raise DisaggError(
                    f"the {kind} between {axis.size} {name}-parallel ranks gave a wrong result: "
                    "check the GPUs' interconnect and the NCCL_* variables (NCCL_DEBUG=INFO)"
                )


def seconds_of(collective: Callable[[Tensor], object], x: Tensor, repeats: int = 3) -> float:
    """The mean time of a collective, after one call that also lines the ranks up."""
    synchronize = torch.get_device_module(x.device).synchronize
    collective(x)
    synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        collective(x)
    synchronize()
    return (time.perf_counter() - began) / repeats


def bandwidth(axis: Axis, device: torch.device) -> float:
    """The bytes a second that each rank sends in a large all-reduce (NCCL's bus bandwidth)."""
    x = torch.zeros(_TIMED_BYTES[device.type] // 4, device=device)
    return 2 * (axis.size - 1) / axis.size * x.nbytes / seconds_of(axis.sum, x)
