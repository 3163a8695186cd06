from torch import Tensor

from disagg_kernels.attention import cudnn
from disagg_kernels.batch import Sequences
from disagg_kernels.mla import triton

obstacle = cudnn.obstacle


def dense_mla_prefill(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    if max(sequences.lengths) < cudnn.BLOCK_TOKENS:
        return triton.dense_mla_prefill(q, cache, expansion, sequences, scale)
    own, read_history = triton.whole_keys(q, cache, expansion, sequences)
    return cudnn.attend_chunks(q, own, read_history, sequences, scale)
