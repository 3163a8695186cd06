import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.attention.triton_flash import Keys, attend_chunks
from disagg_kernels.attention.triton_rows import attend_rows
from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.paging import read_range


def dense_mla_prefill(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences, scale: float, out: Tensor
) -> None:
    heads, expanded, rank = expansion.shape
    nope, page = expanded - out.shape[2], cache.shape[1]

    def expand(records: Tensor) -> Keys:
        both = F.linear(records[:, :rank], expansion.flatten(0, 1)).view(-1, heads, expanded)
        return Keys(both[..., :nope], both[..., nope:], records[:, rank:])

    def read_history(pages: Tensor, start: int, end: int) -> Keys:
        return expand(read_range(cache, pages, start, end))

    own_pages = sequences.page_table[sequences.owners, sequences.positions // page]
    own = expand(cache[own_pages, sequences.positions % page])
    attend_chunks(q, own, read_history, sequences, scale, out)


def dense_mla_decode(
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    sequences: Sequences,
    scale: float,
    out: Tensor,
) -> None:
    attend_rows(q_latent, q_shared, cache[:, :, None], None, sequences, scale, out)


def sparse_mla(
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    selection: Selection,
    scale: float,
    out: Tensor,
) -> None:
    attend_rows(q_latent, q_shared, cache[:, :, None], None, selection, scale, out)
