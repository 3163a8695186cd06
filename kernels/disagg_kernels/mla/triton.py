"""Triton entry points of MLA."""

from torch import Tensor

from disagg_kernels.attention.triton_flash import attend_chunks
from disagg_kernels.attention.triton_rows import attend_rows
from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.mla.keys import expanded_keys


def dense_mla_prefill(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    own, read_history = expanded_keys(q, cache, expansion, sequences, whole=False)
    return attend_chunks(q, own, read_history, sequences, scale)


dense_mla_decode = attend_rows


def sparse_mla(
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    selection: Selection,
    scale: float,
    out: Tensor,
    prefill: Sequences | None,
) -> None:
    attend_rows(q_latent, q_shared, cache, selection, scale, out)
