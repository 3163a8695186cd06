import torch
from torch import Tensor

from disagg_kernels.attention import cudnn
from disagg_kernels.attention.keys import Keys
from disagg_kernels.batch import Sequences
from disagg_kernels.mla import triton
from disagg_kernels.packing import record_width

obstacle = cudnn.obstacle


def dense_mla_prefill(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    if max(sequences.lengths) < cudnn.BLOCK_TOKENS:
        return triton.dense_mla_prefill(q, cache, expansion, sequences, scale)
    heads, expanded, rank = expansion.shape
    nope = q.shape[2] - (record_width(cache, rank) - rank)

    def expand(records: Tensor) -> Keys:
        """cuDNN needs the shared key beside each head's own, so the products leave room for it."""
        latents, shared = records[None, :, :rank].expand(heads, -1, -1), records[:, rank:]
        keys = q.new_empty(len(records), heads, q.shape[2])
        values = q.new_empty(len(records), heads, expanded - nope)
        torch.bmm(latents, expansion[:, :nope].mT, out=keys[..., :nope].transpose(0, 1))
        torch.bmm(latents, expansion[:, nope:].mT, out=values.transpose(0, 1))
        if shared.numel():  # in 8-byte words, which copy several times faster
            keys[..., nope:].view(torch.int64).copy_(shared.view(torch.int64)[:, None])
        return Keys(keys, values, shared)

    own, read_history = triton.expanded_keys(cache, expansion, sequences, expand)
    return cudnn.attend_chunks(q, own, read_history, sequences, scale)
