"""Expands latents into the keys and values of dense prefill."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.attention.keys import Keys, ReadHistory
from disagg_kernels.batch import Sequences
from disagg_kernels.packing import shared_width, unpacked
from disagg_kernels.paging import read_range


def expanded_keys(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences, *, whole: bool
) -> tuple[Keys, ReadHistory]:
    """The step's own keys, and the way to its history's. `whole` keys have the shared key beside
    each head's own, as cuDNN and AITER need it."""
    rank, expand = expansion.shape[2], _whole if whole else _apart
    nope = q.shape[2] - shared_width(cache, rank)

    def keys_of(records: Tensor) -> Keys:
        plain = unpacked(records, rank, expansion.dtype)
        return expand(plain[:, :rank], plain[:, rank:], expansion, nope)

    own = keys_of(cache.flatten(0, 1).index_select(0, sequences.cache_rows))
    return own, lambda pages, start, end: keys_of(read_range(cache, pages, start, end))


def _apart(latents: Tensor, shared: Tensor, expansion: Tensor, nope: int) -> Keys:
    both = F.linear(latents, expansion.flatten(0, 1)).view(-1, *expansion.shape[:2])
    return Keys(both[..., :nope], both[..., nope:], shared)


def _whole(latents: Tensor, shared: Tensor, expansion: Tensor, nope: int) -> Keys:
    """The products leave room for the shared key."""
    heads, expanded, _ = expansion.shape
    keys = latents.new_empty(len(latents), heads, nope + shared.shape[1])
    values = latents.new_empty(len(latents), heads, expanded - nope)
    latents = latents[None].expand(heads, -1, -1)
    torch.bmm(latents, expansion[:, :nope].mT, out=keys[..., :nope].transpose(0, 1))
    torch.bmm(latents, expansion[:, nope:].mT, out=values.transpose(0, 1))
    if shared.numel():  # in 8-byte words, which copy several times faster
        keys[..., nope:].view(torch.int64).copy_(shared.view(torch.int64)[:, None])
    return Keys(keys, values, shared)
