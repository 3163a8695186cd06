"""Host cache operations in plain PyTorch."""

import torch
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.host_cache import OLDEST, Directory, Placement
from disagg_kernels.indexer import Selection


def hot_place(
    selection: Selection,
    sequences: Sequences,
    directory: Directory,
    totals: Tensor,
    placement: Placement,
) -> None:
    placement.selection.rows.fill_(-1)
    placement.missing.fill_(-1)
    for (_, tokens), slot in zip(sequences.spans(), sequences.slots.tolist(), strict=True):
        if slot < 0:
            continue
        tags, ages, hints = (table[slot] for table in directory)
        stale = torch.isin(tags, sequences.cache_rows[tokens])
        tags[stale], ages[stale] = -1, OLDEST
        ages.add_(1).clamp_max_(OLDEST)
        for token in range(tokens.start, tokens.stop):
            entries = (selection.rows[token, : selection.counts[token]] >= 0).nonzero()[:, 0]
            rows = selection.rows[token, entries]
            places = hints[rows % len(hints)].long()
            absent = tags[places] != rows
            ages[places[~absent]] = 0
            new = rows[absent]
            victims = ages.argsort(descending=True, stable=True)[: len(new)].sort().values
            places[absent], tags[victims], ages[victims] = victims, new, 0
            hints[new % len(hints)] = victims.short()
            placement.selection.rows[token, entries] = slot * len(tags) + places.int()
            placement.missing[token, entries[absent]] = new
            totals += totals.new_tensor([len(rows) - len(new), len(new)])


def hot_fetch(placement: Placement, cache: Tensor, buffer: Tensor) -> None:
    absent = placement.missing >= 0
    rows = cache.flatten(0, 1).index_select(0, placement.missing[absent])
    buffer.flatten(0, 1)[placement.selection.rows[absent]] = rows
