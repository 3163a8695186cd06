"""Triton entry points of GQA attention."""

from torch import Tensor

from disagg_kernels.attention.keys import GqaCache, Keys
from disagg_kernels.attention.triton_flash import attend_chunks
from disagg_kernels.attention.triton_rows import attend_rows
from disagg_kernels.batch import Sequences


def gqa_prefill(
    q: Tensor, k: Tensor, v: Tensor, cache: GqaCache, sequences: Sequences, scale: float
) -> Tensor:
    return attend_chunks(q, Keys(k, v), cache.reader(q.dtype), sequences, scale)


def gqa_decode(q: Tensor, cache: GqaCache, sequences: Sequences, scale: float) -> Tensor:
    out = q.new_empty(q.shape)
    attend_rows(q, None, cache, sequences, scale, out)
    return out
