"""Brings the latents that sparse attention has selected from host memory to the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from disagg.kv_cache.parts import CachePart
from disagg.models.scope import Scope
from disagg.models.step import Step
from disagg_kernels.host_cache import hot_fetch, hot_place
from disagg_kernels.indexer import Selection


class HostCacheReader:
    def __init__(self, scope: Scope, latents: CachePart, selects: bool) -> None:
        """A layer that does not select reuses the previous layer's selection and places."""
        self._layer, self._selects = scope.layer, selects
        self._place = scope.bind(hot_place, selected=latents.selected)
        self._fetch = scope.bind(hot_fetch, width=latents.shape[0], stored=latents.dtype)

    def __call__(self, cache: Tensor, step: Step) -> Iterator[tuple[slice, Tensor, Selection]]:
        """Runs of the step's tokens, each with rows on the device and its selection of those."""
        device_buffer = step.cache.device_buffer
        assert step.selection and device_buffer
        if decode := step.batch.decode:
            directory, buffer = device_buffer.of(self._layer)
            if self._selects:
                selection = _of(step.selection, decode.tokens)
                step.placement = self._place(selection, decode, directory, device_buffer.totals)
            assert step.placement
            self._fetch(step.placement, cache, buffer)
            yield decode.tokens, buffer, step.placement.selection
        if prefill := step.batch.prefill:
            first = prefill.tokens.start
            for n, span in prefill.spans():
                end = prefill.cached[n] + prefill.lengths[n]
                pages = prefill.page_table[n, : -(-end // prefill.page_size)]
                tokens = slice(first + span.start, first + span.stop)
                yield tokens, *_staged(cache, pages, _of(step.selection, tokens))


def _of(selection: Selection, tokens: slice) -> Selection:
    return Selection(selection.rows[tokens], selection.counts[tokens])


def _staged(cache: Tensor, pages: Tensor, selection: Selection) -> tuple[Tensor, Selection]:
    """A chunk reads most of its context many times over, so all of that crosses once."""
    count, size, _ = cache.shape
    shifts = pages.new_zeros(count + 1)  # the last is that of -1
    shifts[pages] = (
        torch.arange(len(pages), dtype=pages.dtype, device=pages.device) - pages
    ) * size
    rows = selection.rows + shifts[(selection.rows // size).clamp_(-1, count)]
    return cache.index_select(0, pages), selection._replace(rows=rows)
