"""Batches on shuffled pages, and pools that hold NaN wherever nothing may be read."""

import random

import torch

from disagg_kernels.batch import Batch, Span

PAGE = 16
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def assert_near(actual, expected, dtype):
    """The relative error of the whole tensor; NaN never passes."""
    actual, expected = actual.double(), expected.double()
    assert actual.shape == expected.shape
    error = float((actual - expected).norm() / expected.norm().clamp_min(1e-30))
    assert error < TOLERANCE[dtype], error


def make_spans(shapes, decoding, page=PAGE):
    """A span for each (cached, length), and the number of pages that their pool needs."""
    counts = [-(-(cached + length) // page) for cached, length in shapes]
    rng = random.Random(0)
    pages = rng.sample(range(1, sum(counts) + 3), sum(counts))  # page 0 stays poisoned
    slots = rng.sample(range(1, len(shapes) + 1), len(shapes))
    spans = [
        Span(cached, length, [pages.pop() for _ in range(count)], slot, decoding)
        for (cached, length), count, slot in zip(shapes, counts, slots, strict=True)
    ]
    return spans, sum(counts) + 3


def sequences_of(spans, device, page=PAGE):
    batch = Batch.build(spans, page, device)
    return batch.decode or batch.prefill


def rows_of(span, count, per_page=PAGE):
    return [span.pages[i // per_page] * per_page + i % per_page for i in range(count)]


def poisoned(tensor):
    """All bits set, which is NaN in every format and in each field of a packed record."""
    tensor.view(torch.uint8).fill_(255)
    return tensor


def paged(spans, pages, contents, per_page=PAGE):
    """A pool that holds each span's entries, and NaN elsewhere."""
    pool = poisoned(contents[0].new_empty(pages, per_page, *contents[0].shape[1:]))
    for span, entries in zip(spans, contents, strict=True):
        pool.flatten(0, 1)[rows_of(span, len(entries), per_page)] = entries
    return pool


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
