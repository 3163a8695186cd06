"""Dense MLA prefill on AITER."""

from torch import Tensor

from disagg_kernels.attention import aiter
from disagg_kernels.batch import Sequences
from disagg_kernels.mla.keys import expanded_keys

obstacle = aiter.obstacle


def dense_mla_prefill(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    own, read_history = expanded_keys(q, cache, expansion, sequences, whole=True)
    return aiter.attend_chunks(q, own, read_history, sequences, scale)
