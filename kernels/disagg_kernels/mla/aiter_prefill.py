from torch import Tensor

from disagg_kernels.attention import aiter
from disagg_kernels.batch import Sequences
from disagg_kernels.mla.triton import whole_keys

obstacle = aiter.obstacle


def dense_mla_prefill(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    return aiter.attend_chunks(q, *whole_keys(q, cache, expansion, sequences), sequences, scale)
