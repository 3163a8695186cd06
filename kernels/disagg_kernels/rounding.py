"""Activations quantized to fp8 by the kernel that makes them, for the fp8 product that follows.

Such an operation takes `rounding`, the columns that share a scale in that product, or None. It is a
hint: a backend may return a plain tensor all the same, and the product then rounds it.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from disagg_kernels.packing import E4M3

# Up to this many, an fp8 product is bound by reading its weights, and its inputs stay in 16 bits.
FEW_TOKENS = 64


@dataclass(frozen=True)
class Rounded:
    """[T, K] activations in e4m3, with a scale for each token and block of columns."""

    values: Tensor
    scales: Tensor  # [T, blocks] fp32; for Hopper's products, each block's lie together
    plain: Tensor | None = None  # before rounding; a norm keeps that for its other readers

    @classmethod
    def empty(
        cls,
        like: Tensor,
        columns: int,
        block: int,
        e4m3: torch.dtype = E4M3,
        keep: bool = False,
        by_block: bool = True,
    ) -> "Rounded":
        """For as many tokens as `like` has. With `keep`, that is `plain`."""
        tokens, blocks = len(like), -(-columns // block)
        if by_block:  # each starts on 16 bytes
            scales = like.new_empty(blocks, tokens + -tokens % 4, dtype=torch.float32).T[:tokens]
        else:
            scales = like.new_empty(tokens, blocks, dtype=torch.float32)
        return cls(like.new_empty(len(like), columns, dtype=e4m3), scales, like if keep else None)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)


Activations = Tensor | Rounded


def plain(x: Activations) -> Tensor:
    if isinstance(x, Tensor):
        return x
    assert x.plain is not None
    return x.plain


def by_head(rounding: int | None) -> int | None:
    """Attention's `rounding`. Its heads are computed apart, so no scale can span a token. A product
    with a scale for each channel takes blocks of 128 as well."""
    return rounding and min(rounding, 128)


def hinted(form: Callable[..., Any], rounding: int | None, tokens: int) -> Callable[..., Any]:
    """A backend's function, given `rounding` if it has such a parameter and the batch is large."""
    wanted = rounding and tokens > FEW_TOKENS and _can_round(form)
    return partial(form, rounding=rounding) if wanted else form


def join_heads(parts: Sequence[Activations]) -> Activations:
    """[T, H * d] from runs of tokens [t, H, d], of which the last may be rounded."""
    if isinstance(last := parts[-1], Tensor):
        return (last if len(parts) == 1 else torch.cat(list(map(plain, parts)))).flatten(1)
    if len(parts) == 1:
        return last
    from disagg_kernels.triton_rounding import rounded

    block = last.shape[1] // last.scales.shape[1]
    runs = [*(rounded(plain(x).flatten(1), block, E4M3) for x in parts[:-1]), last]
    values = torch.cat([x.values.view(torch.uint8) for x in runs]).view(E4M3)
    scales = Rounded.empty(values, last.scales.shape[1], 1).scales
    return Rounded(values, scales.copy_(torch.cat([x.scales for x in runs])))


@cache
def _can_round(form: Callable[..., Any]) -> bool:
    return "rounding" in inspect.signature(form).parameters
