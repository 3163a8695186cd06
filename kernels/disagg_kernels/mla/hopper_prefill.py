"""Dense MLA prefill on Hopper: expands the latents, and runs attention/hopper_flash.cuh."""

import torch
from torch import Tensor

from disagg_kernels.attention import hopper
from disagg_kernels.batch import Sequences
from disagg_kernels.mla.keys import expanded_keys
from disagg_kernels.rounding import Activations


def obstacle(dtype: torch.dtype, key_dim: int, value_dim: int, shared: int) -> str | None:
    if shared not in (0, 64):
        return "it needs a shared key of 64 or none"
    return hopper.obstacle(dtype, key_dim, value_dim)


def dense_mla_prefill(
    q: Tensor,
    cache: Tensor,
    expansion: Tensor,
    sequences: Sequences,
    scale: float,
    rounding: int | None = None,
) -> Activations:
    own, read_history = expanded_keys(q, cache, expansion, sequences, whole=False)
    return hopper.attend_chunks(q, own, read_history, sequences, scale, rounding)
