"""The buffer of recently read rows, in front of a cache that keeps changing."""

import pytest
import torch

from disagg_kernels.batch import PADDING, Batch, Span
from disagg_kernels.host_cache import Directory, hot_fetch, hot_place
from disagg_kernels.indexer import Selection

PAGE = 16


class Rig:
    """Three slots. Each request has two pages, and selects no row that another writes."""

    def __init__(self, kernels, device, places, hints, rows=96, columns=20):
        self.device = device
        self.place, self.fetch = kernels.bind(hot_place), kernels.bind(hot_fetch)
        self.cache = torch.randn(rows // PAGE, PAGE, columns, device=device)
        self.buffer = torch.full((3, places, columns), torch.nan, device=device)
        self.directory = Directory.empty(3, places=places, hints=hints, device=device)

    def step(self, spans, rows, counts):
        """Returns how many rows were fetched."""
        sequences = Batch.build(spans, PAGE, self.device).decode
        written = sequences.cache_rows[sequences.cache_rows >= 0]
        self.cache.flatten(0, 1)[written] += 1
        rows, counts = (torch.as_tensor(x, device=self.device).int() for x in (rows, counts))
        totals = torch.zeros(2, dtype=torch.int64, device=self.device)
        placement = self.place(Selection(rows, counts), sequences, self.directory, totals)
        self.fetch(placement, self.cache, self.buffer)

        valid = (rows >= 0) & (torch.arange(rows.shape[1], device=self.device) < counts[:, None])
        valid &= sequences.positions[:, None] >= 0
        placed = placement.selection.rows
        assert (placed >= 0).equal(valid)
        assert self.buffer.flatten(0, 1)[placed[valid]].equal(self.cache.flatten(0, 1)[rows[valid]])
        fetched = int((placement.missing >= 0).sum())
        assert totals.tolist() == [int(valid.sum()) - fetched, fetched]
        return fetched


def span(slot, cached=0, length=1):
    return Span(cached, length, [2 * slot, 2 * slot + 1], slot, decoding=True)


@pytest.mark.parametrize(("length", "hints"), [(1, 96), (3, 96), (3, 7)])
def test_every_selected_row_arrives_as_it_now_is(kernels, device, length, hints):
    """With no spare place, with hints that collide, and with rows that are written again."""
    rig = Rig(kernels, device, places=11 * length, hints=hints)
    for _ in range(12):
        spans = [span(2, int(torch.randint(9, ())), length), PADDING, span(0, 3, length)]
        rows = torch.rand(2 * length + 1, 24).argsort(1)[:, :11] - 1
        rows[:length] += 64 * (rows[:length] >= 0)
        rig.step(spans, rows, torch.randint(8, 12, (len(rows),)))


def test_the_longest_unread_rows_make_room(kernels, device):
    rig = Rig(kernels, device, places=6, hints=96)
    selections = [[40, 41], [42, 43], [44, 45], [40, 43], [46, 47], [40, 43], [44, 45], [41, 42]]
    fetched = [rig.step([span(1)], [rows], [2]) for rows in selections]
    assert fetched == [2, 2, 2, 0, 2, 0, 0, 2]


def test_an_age_does_not_wrap_around(kernels, device):
    rig = Rig(kernels, device, places=2, hints=96)
    selections = [40, *[41] * 130, 42, 41]
    assert sum(rig.step([span(1)], [[row]], [1]) for row in selections) == 3


def test_a_row_that_is_written_again_gives_up_its_place(kernels, device):
    rig = Rig(kernels, device, places=2, hints=96)
    steps = [(0, 40), (0, 33), (1, 41), (2, 40)]  # position 1 is row 33
    fetched = [rig.step([span(1, cached)], [[row]], [1]) for cached, row in steps]
    assert fetched == [1, 1, 1, 0]


def test_queries_of_one_request_share_their_rows(kernels, device):
    rig = Rig(kernels, device, places=9, hints=96)
    assert rig.step([span(0, length=3)], [[40, 41, 42], [41, 42, 43], [40, 43, 44]], [3] * 3) == 5


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("length", "width"), [(1, 2048), (3, 2051)])
def test_real_widths(kernels, device, length, width):
    rig = Rig(kernels, device, (length + 1) * width, hints=4096, rows=8192, columns=576)
    liking = torch.rand(8192)
    for cached in range(20):
        rows = (liking + 0.3 * torch.rand(2 * length, 8192)).topk(width).indices
        writers = torch.tensor([0, 1]).repeat_interleave(length)[:, None]  # the other's slot
        rows[rows // (2 * PAGE) == writers] = -1
        rig.step([span(n, cached, length) for n in (1, 0)], rows, [width] * len(rows))
