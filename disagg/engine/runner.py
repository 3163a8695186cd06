"""Runs a step plan on one device."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.cache.pools import CachePools
from disagg.engine.graphs import DecodeGraphs
from disagg.engine.plan import AWAITED, Draw, StepPlan
from disagg.engine.request import Token
from disagg.engine.sampler import Sampler, Samples
from disagg.models.model import Model
from disagg_kernels.batch import Batch, Span, upload

Wait = Callable[[], None]
# Told how many layers have been launched, and how to wait for them.
OnLayers = Callable[[int, Wait], None]


class Launched(NamedTuple):
    """A step that the device may still be running."""

    samples: Samples | None
    draws: list[Draw]
    wait: Wait

    def read(self) -> list[Token | None]:
        """A token for each draw, None if its logits were not finite. It waits for this step, whose
        cache is then settled, and not for any launched after it."""
        self.wait()
        return self.samples.read(self.draws) if self.samples else []


class Runner:
    def __init__(self, model: Model, cache: CachePools) -> None:
        self.model, self.cache = model, cache
        self._sampler = Sampler(cache.slots, model.vocab_size, model.device)
        self._graphs: DecodeGraphs | None = None
        # A step's inputs index this: every token id, and then each slot's latest draw.
        self._ids = torch.arange(model.vocab_size + cache.slots, device=model.device)
        self._latest = self._ids[model.vocab_size :].zero_()

    def capture_graphs(self, max_model_len: int) -> None:
        layout = self.cache.layout
        pages, device = layout.pages_for(max_model_len), self.model.device
        self._graphs = DecodeGraphs(
            self._forward, self.cache.slots, pages, layout.page_size, device
        )

    @torch.inference_mode()
    def launch(self, plan: StepPlan, on_layers: OnLayers | None = None) -> Launched:
        """Queue the step. On a GPU nothing here waits for the device."""
        cache, device, samples = self.cache, self.model.device, None
        cache.copy_states(
            [(cache.slots + w.restore, w.slot) for w in plan if w.restore is not None]
        )
        spans = [Span(w.cached, len(w.tokens), w.pages, w.slot, w.decoding) for w in plan]
        tokens = np.fromiter(chain.from_iterable(work.tokens for work in plan), np.int32)
        slots, ends = np.array([s.slot for s in spans]), np.cumsum([s.length for s in spans])
        awaited = tokens[ends - 1] == AWAITED
        tokens[ends[awaited] - 1] = self.model.vocab_size + slots[awaited]
        drawing = np.array([work.draw is not None for work in plan])
        if self._graphs and len(tokens) == len(spans) and spans[-1].decoding and drawing.all():
            hidden = self._graphs.replay(tokens, spans)
            (drawn_slots,) = upload([slots], device)
        else:
            batch = Batch.build(spans, cache.layout.page_size, device)
            numbers, rows, drawn_slots = upload([tokens, ends[drawing] - 1, slots[drawing]], device)
            hidden = self._forward(numbers, batch, rows)
        cache.copy_states([(w.slot, cache.slots + w.save) for w in plan if w.save is not None])
        if draws := [work.draw for work in plan if work.draw]:
            logits = self.model.logits(hidden)
            samples = self._sampler.sample(logits, draws, slots[drawing].tolist())
            self._latest[drawn_slots] = samples.ids
            samples = samples.to_host()
        return Launched(samples, draws, self._mark())

    def run(self, plan: StepPlan) -> list[Token | None]:
        return self.launch(plan).read()

    def _mark(self) -> Wait:
        """For all that has been launched so far."""
        if self.model.device.type == "cpu":
            return lambda: None
        return torch.cuda.current_stream().record_event().synchronize

    def _forward(self, numbers: Tensor, batch: Batch, wanted: Tensor | None = None) -> Tensor:
        return self.model.forward(self._ids.index_select(0, numbers), batch, self.cache, wanted)
