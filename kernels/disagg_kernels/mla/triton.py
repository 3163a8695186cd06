from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.attention.keys import Keys, ReadHistory
from disagg_kernels.attention.triton_flash import attend_chunks
from disagg_kernels.attention.triton_rows import attend_rows
from disagg_kernels.batch import Sequences
from disagg_kernels.packing import record_width, unpacked
from disagg_kernels.paging import read_range


def dense_mla_prefill(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    heads, expanded, rank = expansion.shape
    nope = q.shape[2] - (record_width(cache, rank) - rank)

    def expand(records: Tensor) -> Keys:
        both = F.linear(records[:, :rank], expansion.flatten(0, 1)).view(-1, heads, expanded)
        return Keys(both[..., :nope], both[..., nope:], records[:, rank:])

    return attend_chunks(q, *expanded_keys(cache, expansion, sequences, expand), sequences, scale)


def whole_keys(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences
) -> tuple[Keys, ReadHistory]:
    """As expanded_keys, with the shared key beside each head's own, for cuDNN and AITER."""
    heads, expanded, rank = expansion.shape
    nope = q.shape[2] - (record_width(cache, rank) - rank)

    def expand(records: Tensor) -> Keys:
        """The products leave room for the shared key."""
        latents, shared = records[None, :, :rank].expand(heads, -1, -1), records[:, rank:]
        keys = q.new_empty(len(records), heads, q.shape[2])
        values = q.new_empty(len(records), heads, expanded - nope)
        torch.bmm(latents, expansion[:, :nope].mT, out=keys[..., :nope].transpose(0, 1))
        torch.bmm(latents, expansion[:, nope:].mT, out=values.transpose(0, 1))
        if shared.numel():  # in 8-byte words, which copy several times faster
            keys[..., nope:].view(torch.int64).copy_(shared.view(torch.int64)[:, None])
        return Keys(keys, values, shared)

    return expanded_keys(cache, expansion, sequences, expand)


def expanded_keys(
    cache: Tensor, expansion: Tensor, sequences: Sequences, expand: Callable[[Tensor], Keys]
) -> tuple[Keys, ReadHistory]:
    """The step's own keys, and the way to its history's."""

    def keys_of(records: Tensor) -> Keys:
        return expand(unpacked(records, expansion.shape[2], expansion.dtype))

    own = keys_of(cache.flatten(0, 1).index_select(0, sequences.cache_rows))
    return own, lambda pages, start, end: keys_of(read_range(cache, pages, start, end))


dense_mla_decode = sparse_mla = attend_rows
