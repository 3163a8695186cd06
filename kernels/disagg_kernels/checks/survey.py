"""Sample layer traits that cover every operation and format, at released models' head sizes.
The matrices are smaller than theirs.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from disagg_kernels import (
    attention,
    attention_residuals,
    conv,
    gemv,
    host_cache,
    hyper_connections,
    indexer,
    kda,
    mla,
    moe,
    norm,
    quantized,
    rope,
    sampling,
)
from disagg_kernels.operation import Operation
from disagg_kernels.packing import E4M3, ScaleFormat
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.targets import target_of

Use = tuple[Operation[..., Any], dict[str, Any]]
HIDDEN, WIDTH, EXPERTS = 2048, 1024, 16


def survey(device: torch.device, dtype: torch.dtype) -> Iterator[Use]:
    """Each operation with its traits. fp8 is left out where the device lacks it."""
    target = target_of(device)
    uses = [*_without_pages(), *_paged(dtype, None)]
    for scales, group in ((torch.uint8, 32), (E4M3, 16), (torch.bfloat16, 32)):
        uses += _products(torch.uint8, scales, (1, group))
    if not target.fp8_obstacle:
        uses += _paged(target.e4m3, "arbitrary_fp32")
        for block in ((128, 128), (1, None)):
            uses += _products(E4M3, torch.float32, block)
    uses += _before_products(128 if target.name == "sm_90" and dtype == torch.bfloat16 else None)
    stacks = tuple(torch.empty(shape, dtype=dtype, device="meta") for shape in _stack_shapes())
    uses.append((moe.moe_experts, dict(weights=stacks, active=2, limit=None)))
    if dtype == torch.bfloat16 and target.name == "sm_90":
        uses += _gemvs(stacks)
    return ((op, dict(dtype=dtype, **traits)) for op, traits in uses)


def _without_pages() -> Iterator[Use]:
    heads = dict(heads=16, head_dim=128)
    for bound in (-5.0, None):
        yield kda.kda_prefill, dict(heads, lower_bound=bound)
        step = dict(heads, lower_bound=bound, taps=4, silu=bound is None)
        yield from ((kda.kda_decode, dict(step, defers=defers)) for defers in (False, True))
    yield conv.conv, dict(channels=3 * 16 * 128, taps=4)
    yield rope.rope, dict(heads=64, head_dim=128, rotated=64, pairs=False)
    yield hyper_connections.hyper_write, dict(streams=4, hidden=4096)
    yield moe.swiglu, dict(width=2048, limit=10.0)
    yield moe.moe_route, dict(experts=256, routing=moe.Routing(8, 8, 4, True, 2.5))
    yield moe.moe_route, dict(experts=128, routing=moe.Routing(8, 1, 1, True, 1.0, softmax=True))
    for op in (sampling.adjust_logits, sampling.pick_tokens, sampling.record_tokens):
        yield op, dict(vocabulary=129_280)
    yield sampling.accept_drafts, {}


def _before_products(rounding: int | None) -> Iterator[Use]:
    """The operations that may round their output for Hopper's fp8 products."""
    for op, traits in (
        (norm.gated_norm, dict(heads=16, head_dim=128)),
        (norm.rms_norm, dict(heads=1, width=7168)),
        (hyper_connections.hyper_read, dict(streams=4, hidden=4096, rounds=20)),
        (attention_residuals.depth_read, dict(hidden=7168)),
        (mla.expand_latents, dict(heads=16, rank=512, value_dim=256)),
    ):
        yield op, dict(traits, rounding=rounding)
    if rounding:  # before a product with a scale for each channel
        yield norm.gated_norm, dict(heads=32, head_dim=128, rounding=4096)


def _paged(stored: torch.dtype, scales: ScaleFormat | None) -> Iterator[Use]:
    gqa = dict(heads=32, kv_heads=8, key_dim=128, stored=stored)
    yield rope.gqa_cache_write, gqa
    yield attention.gqa_prefill, dict(gqa, value_dim=128)
    yield attention.gqa_decode, gqa
    latents: dict[str, Any] = dict(heads=16, rank=512, shared=64, scales=scales)
    yield rope.rope_cache_write, dict(latents, key_dim=192, pairs=True)
    yield mla.dense_mla_prefill, dict(latents, key_dim=192, value_dim=128)
    yield mla.dense_mla_decode, latents
    for shared, pool, heads in ((64, 1, 64), (0, 4, 32)):  # DeepSeek-V3.2's, and GLM-5.3-Flash's
        keys: dict[str, Any] = dict(head_dim=128, pool=pool, scales=scales)
        yield mla.sparse_mla, dict(latents, heads=64 if shared else 8, shared=shared)
        yield indexer.index_cache_write, keys
        yield indexer.index_select, dict(keys, heads=heads, kept=2048 // pool)
        yield host_cache.hot_place, dict(selected=2048 + pool - 1)
    yield (
        host_cache.hot_fetch,
        dict(width=656, stored=torch.uint8) if scales else dict(width=576, stored=stored),
    )


def _products(
    held: torch.dtype, scales_dtype: torch.dtype, block: tuple[int, int | None]
) -> Iterator[Use]:
    four_bit = held == torch.uint8

    def outline(*shape: int) -> Quantized:
        *leading, rows, columns = shape
        high, wide = block[0], block[1] or columns
        values = torch.empty(*leading, rows, columns // (1 + four_bit), dtype=held, device="meta")
        scales = values.new_empty(*leading, rows // high, columns // wide, dtype=scales_dtype)
        row_scales = torch.empty(*leading, rows, device="meta") if scales_dtype == E4M3 else None
        return Quantized(values, scales, (high, wide), row_scales)

    common: dict[str, Any] = dict(four_bit=four_bit)
    yield quantized.quantised_linear, dict(common, weights=(outline(WIDTH, HIDDEN),), biased=False)
    stacks = tuple(outline(*shape) for shape in _stack_shapes())
    limit = moe.SoftLimits(4.0, 25.0) if four_bit else None
    if not four_bit:
        matrices = tuple(outline(*shape[1:]) for shape in _stack_shapes())
        yield quantized.quantised_mlp, dict(common, weights=matrices, limit=limit)
    yield quantized.quantised_experts, dict(common, weights=stacks, active=2, limit=limit)


def _gemvs(plain: tuple[Tensor, ...]) -> Iterator[Use]:
    *_, (_, in_fp8) = _products(E4M3, torch.float32, (128, 128))
    for stacks in (plain, in_fp8["weights"]):
        matrices = tuple(x[0] if isinstance(x, Tensor) else x.expert(0) for x in stacks)
        yield gemv.gemv, dict(matrices=matrices[:1], biased=True)
        yield gemv.gemv_mlp, dict(matrices=matrices, limit=10.0)
        yield gemv.gemv_experts, dict(matrices=stacks + matrices, active=2, limit=None)


def _stack_shapes() -> list[tuple[int, int, int]]:
    return [(EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)]
