from torch import Tensor

from disagg_kernels.attention.triton_flash import Keys, attend_chunks
from disagg_kernels.attention.triton_rows import attend_rows
from disagg_kernels.batch import Sequences
from disagg_kernels.paging import read_range


def gqa_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    sequences: Sequences,
    scale: float,
    out: Tensor,
) -> None:
    def read_history(pages: Tensor, start: int, end: int) -> Keys:
        return Keys(
            read_range(key_cache, pages, start, end), read_range(value_cache, pages, start, end)
        )

    attend_chunks(q, Keys(k, v), read_history, sequences, scale, out)


def gqa_decode(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    sequences: Sequences,
    scale: float,
    out: Tensor,
) -> None:
    attend_rows(q, None, key_cache, value_cache, sequences, scale, out)
