"""Runs a step plan on one device."""

from collections.abc import Callable, Sequence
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
from disagg.engine.scorer import Scores, score, scored_rows
from disagg.engine.spread import spread
from disagg.models.model import Model
from disagg.models.step import Saves
from disagg_kernels.batch import Batch, Span, upload

Wait = Callable[[], None]
# Told how many layers have been launched, and how to wait for them.
OnLayers = Callable[[int, Wait], None]
# Gives the step's draws with their masks. It is called once the model has been launched.
MaskedDraws = Callable[[], list[Draw]]


class Launched(NamedTuple):
    """A step that the device may still be running."""

    samples: Samples | None
    draws: list[Draw]
    wait: Wait
    scores: Sequence[Scores] = ()

    def read(self) -> list[Token | None]:
        """A token for each draw, None if its logits were not finite. It waits for this step, whose
        cache is then settled, and not for any launched after it."""
        self.wait()
        for slab in self.scores:
            slab.deliver()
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
    def launch(
        self, plan: StepPlan, on_layers: OnLayers | None = None, masked: MaskedDraws | None = None
    ) -> Launched:
        """Queue the step. On a GPU nothing here waits for the device."""
        cache, device, samples = self.cache, self.model.device, None
        scores: Sequence[Scores] = ()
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
            scored = scored_rows(plan)
            wanted = np.concatenate([ends[drawing] - 1, *scored])
            numbers, rows, drawn_slots = upload([tokens, wanted, slots[drawing]], device)
            after = (lambda layers: on_layers(layers, self._mark())) if on_layers else None
            ids, saves = self._ids.index_select(0, numbers), self._saves(plan, batch)
            hidden = self.model.forward(ids, batch, cache, rows, saves, after)
            if scored:
                scores = score(self.model, hidden[len(drawn_slots) :], plan)
                hidden = hidden[: len(drawn_slots)]
        ending = [work for work in plan if not work.save_offset]
        cache.copy_states([(w.slot, cache.slots + w.save) for w in ending if w.save is not None])
        if draws := [work.draw for work in plan if work.draw]:
            logits, ranks = self.model.logits(hidden), self.model.ranks
            if ranks.rank == 0:  # alone, since two ranks could round a draw differently
                draws = masked() if masked else draws
                samples = self._sampler.sample(logits, draws, slots[drawing].tolist())
            ids = samples.ids if samples else self._ids.new_empty(len(draws))
            self._latest[drawn_slots] = ranks.broadcast(ids, 0)
            samples = samples.to_host() if samples else None
        return Launched(samples, draws, self._mark(), scores)

    def run(self, plan: StepPlan, on_layers: OnLayers | None = None) -> list[Token | None]:
        return self.launch(plan, on_layers).read()

    def spread(self, pages: Sequence[int], slot: int) -> None:
        if self.model.ranks.size > 1:
            spread(self.cache, self.model.ranks, pages, slot)

    def stop(self) -> None:
        """There will be no more steps."""

    def _mark(self) -> Wait:
        """For all that has been launched so far."""
        if self.model.device.type == "cpu":
            return lambda: None
        return torch.cuda.current_stream().record_event().synchronize

    def _saves(self, plan: StepPlan, batch: Batch) -> Saves | None:
        chunks = [work for work in plan if not work.decoding]
        if not batch.prefill or not any(work.save_offset for work in chunks):
            return None
        states = [self.cache.slots + (work.save or 0) for work in chunks]
        return Saves(batch.prefill, [work.save_offset for work in chunks], states)

    def _forward(self, numbers: Tensor, batch: Batch) -> Tensor:
        return self.model.forward(self._ids.index_select(0, numbers), batch, self.cache)
