"""Times one rank of a worker that no single GPU holds, with random weights.

python benchmarks/rank.py CONFIG_JSON [--tensor-parallel 8] [--tokens 8192] [--profile]

The rank has its true shapes. Its collectives go to torch's fake process group, which moves nothing,
so the time on the links is left out.
"""

import argparse
import sys
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from benchmarks.load import Load
from disagg.common import hub
from disagg.distributed.dispatch import AllGatherDispatcher, Routed
from disagg.distributed.tensor_parallel import Ranks
from disagg.engine.engine import Engine
from disagg.engine.runner.model_runner import ModelRunner
from disagg.engine.startup.builder import choose_device
from disagg.kv_cache.pools import CachePools
from disagg.models.layers.mlp import Moe
from disagg.models.loader import build_model
from disagg.models.model import Model
from disagg.models.quantization.declared import outline_quantized
from disagg.models.quantization.scheme import Scheme
from disagg.models.scope import Scope, Shapes
from disagg_kernels.backends import Kernels
from disagg_kernels.quantized.matrix import Quantized
from tests.oracle.make_slice import draw

PAGE, DISTINCT_EXPERTS = 64, 16


class FakeRanks(Ranks):
    """The fake process group leaves outputs unwritten, and routing on those would favour a few
    experts. Here the other ranks seem to have sent what this one did."""

    def all_gather(self, x: Tensor) -> Tensor:
        rows = super().all_gather(x[:0])
        return x.repeat(self.size, *[1] * (rows.dim() - 1))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        super().reduce_scatter(x)
        return x.chunk(self.size)[self.rank]

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        rows = super().all_to_all(x[:0], [0] * self.size, [0] * self.size)
        return (
            x.contiguous()
            if len(x) == sum(received)
            else rows.new_zeros(sum(received), *x.shape[1:])
        )

    def gather_columns(self, x: Tensor) -> Tensor:
        return x[:, :0] if self.rank else x.repeat(1, self.size)


class RandomWeights(Shapes):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return draw(name, shape, 0, self._device).bfloat16()

    def read_quantized(
        self, scheme: Scheme, module: str, rows: int, columns: int
    ) -> Quantized | None:
        """Drawing every expert whole would take minutes, so copies of a few fill the stacks."""
        if ".experts." not in module:
            return _quantized(scheme, module, rows, columns, self._device)
        layer, _, rest = module.partition(".experts.")
        number = zlib.crc32(module.encode()) % DISTINCT_EXPERTS
        name = f"{layer}.experts.{number}.{rest.partition('.')[2]}"
        return _quantized(scheme, name, rows, columns, self._device)


_drawn: dict[str, Quantized | None] = {}


def _quantized(
    scheme: Scheme, module: str, rows: int, columns: int, device: torch.device
) -> Quantized | None:
    if module not in _drawn:
        if len(_drawn) > 4 * DISTINCT_EXPERTS:
            _drawn.clear()
        if found := outline_quantized(scheme, module, rows, columns):
            if found.four_bit:
                raise SystemExit("only bf16 and fp8 weights can be drawn")
            weight = draw(f"{module}.weight", (rows, columns), 0, device)
            scale = float(weight.abs().max()) / 448
            scales = torch.full(found.scales.shape, scale, device=device)
            found = Quantized((weight / scale).to(found.values.dtype), scales, found.block)
        _drawn[module] = found
    return _drawn[module]


def balance_experts(load: Load, model: Model, tokens: int) -> None:
    """Random routers favour some experts. This moves each one's bias, as training does, until the
    prompt uses them evenly."""

    def balancing(route: Any, logits: Tensor, bias: Tensor, routing: Any) -> Any:
        for rate in np.geomspace(0.03, 1e-4, 200) if len(logits) == tokens else ():
            counts = route(logits, bias, routing)[0].flatten().bincount(minlength=len(bias))
            bias -= rate * (counts - counts.float().mean()).sign()
        return route(logits, bias, routing)

    with ExitStack() as patches:
        for moe in (block._mlp for block in model.blocks if isinstance(block._mlp, Moe)):
            patches.enter_context(mock.patch.object(moe, "_route", partial(balancing, moe._route)))
        load.first_token_ms(tokens)


def expert_use(load: Load, tokens: int) -> str:
    """How evenly a prompt uses the experts."""
    counts, dispatch = list[Tensor](), AllGatherDispatcher.dispatch

    def counted(self: Any, routed: Routed, spare_rows: int) -> Any:
        if len(routed.x) == tokens:
            counts.append(routed.experts.flatten().bincount().float())
        return dispatch(self, routed, spare_rows)

    with mock.patch.object(AllGatherDispatcher, "dispatch", counted):
        load.first_token_ms(tokens)
    used = min(int(layer.count_nonzero()) for layer in counts)
    busiest = median(float(layer.max() / layer.mean()) for layer in counts)
    return f"every layer uses {used} experts or more; the busiest gets {busiest:.1f} times the mean"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--tensor-parallel", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also list the kernels")
    args = parser.parse_args()
    device, size = choose_device("auto"), args.tensor_parallel
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)

    weights, ranks = RandomWeights(device), FakeRanks(0, size, dist.group.WORLD)
    root = Scope(weights, Kernels(device), device, torch.bfloat16)
    model = build_model(hub.read_json(args.config), root, weights.read_quantized, ranks=ranks)[0]
    layout = model.cache_layout(PAGE)
    cache = CachePools(layout, layout.pages_for(args.tokens + 1), 1, device)
    engine = Engine(ModelRunner(model, cache), 8192, args.tokens + 1)
    load = partial(Load, engine, timed_steps=0)  # each new one gives the same prompt
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU")
    balance_experts(load(), model, min(args.tokens, 8192))
    print(expert_use(load(), min(args.tokens, 8192)))
    runs = [load().first_token_ms(args.tokens) for _ in range(1 + args.repeats)][1:]
    print(f"ttft_{args.tokens}_ms: {median(runs):.2f} ({', '.join(f'{x:.2f}' for x in runs)})")
    if args.profile:
        load(profile=True).first_token_ms(args.tokens)


if __name__ == "__main__":
    main()
