"""Dense MLA prefill on cuDNN."""

from torch import Tensor

from disagg_kernels.attention import cudnn
from disagg_kernels.batch import Sequences
from disagg_kernels.mla import triton
from disagg_kernels.mla.keys import expanded_keys

obstacle = cudnn.obstacle


def dense_mla_prefill(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    if max(sequences.lengths) < cudnn.BLOCK_TOKENS:
        return triton.dense_mla_prefill(q, cache, expansion, sequences, scale)
    own, read_history = expanded_keys(q, cache, expansion, sequences, whole=True)
    return cudnn.attend_chunks(q, own, read_history, sequences, scale)
