"""Self-check probes of the host cache (HiSparse)."""

import torch
from torch import Tensor

from disagg_kernels.checks.draw import Draw
from disagg_kernels.host_cache import Directory, Placement
from disagg_kernels.indexer import Selection
from disagg_kernels.operation import Form


def hot_place(run: Form, draw: Draw, selected: int) -> list[Tensor]:
    """Four steps, so that rows are found, fetched and evicted. No two rows share a hint."""
    paged, places, span = draw.decoding(), 2 * selected, 4 * selected
    directory = Directory.empty(paged.slots, places=places, hints=span, device=draw.device)
    totals, results = torch.zeros(2, dtype=torch.int64, device=draw.device), []
    for _ in range(4):
        rows = draw.fp32(paged.tokens, span).argsort(1)[:, :selected].int() - 1
        selection = Selection(rows, draw.integers(selected - 2, selected, paged.tokens))
        placement = run(selection, paged.sequences, directory, totals)
        results += [placement.selection.rows, placement.missing]
    return [*results, totals]


def hot_fetch(run: Form, draw: Draw, width: int, stored: torch.dtype) -> list[Tensor]:
    cache, buffer = (draw.integers(0, 255, n, 50, width).to(stored) for n in (3, 2))
    places = draw.fp32(2, 50).flatten().argsort()[:70].view(2, 35).int()
    missing = draw.integers(-99, 149, 2, 35).clamp_min(-1)
    run(Placement(Selection(places, draw.integers(35, 35, 2)), missing), cache, buffer)
    return [buffer]
