"""Random inputs on the GPU, in shuffled pages."""

import torch
from torch import Tensor

from disagg_kernels.batch import Batch, Sequences, Span

CUDA, PAGE = torch.device("cuda"), 64


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=CUDA)


def sequences_of(shapes: list[tuple[int, int]], decoding: bool) -> Sequences:
    """One for each (cached, length). Sequence n has slot n."""
    counts = [-(-sum(shape) // PAGE) for shape in shapes]
    pages = [run.tolist() for run in torch.randperm(sum(counts)).split(counts)]
    spans = [Span(*shape, pages[n], n, decoding) for n, shape in enumerate(shapes)]
    batch = Batch.build(spans, PAGE, CUDA)
    sequences = batch.decode or batch.prefill
    assert sequences
    return sequences


def paged(entries: Tensor, sequences: Sequences) -> Tensor:
    """A pool that holds the first sequence's entries."""
    cache = torch.empty_like(entries).unflatten(0, (-1, PAGE))
    cache[sequences.page_table[0]] = entries.view(cache.shape)
    return cache
