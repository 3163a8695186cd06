"""Runs a step plan on one device."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.cache.pools import CachePools
from disagg.engine.drafter import Accepted, Drafter, Verified, with_drafts
from disagg.engine.graphs import DecodeGraphs
from disagg.engine.inputs import Inputs, TokenTable
from disagg.engine.plan import LATE, Draw, StepPlan, Work, draft_room
from disagg.engine.request import Token
from disagg.engine.sampler import Sampler, Samples
from disagg.engine.scorer import Scores, score, scored_rows
from disagg.engine.spread import spread
from disagg.models.model import Model
from disagg.models.step import Saves
from disagg_kernels.batch import Batch, upload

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
    accepted: Accepted | None = None
    late_logits: Sequence[Tensor] = ()  # of each LATE draw

    def read(self) -> list[Token | None]:
        """A token for each work that draws, None if its logits were not finite. It waits for this
        step, and not for any launched after it. The step's cache is then settled, but for that of
        drafts."""
        self.wait()
        for slab in self.scores:
            slab.deliver()
        tokens = self.samples.read(self.draws) if self.samples else []
        return self.accepted.gather(tokens) if self.accepted and tokens else tokens


class _Forwarded(NamedTuple):
    """The model's part of a step, as launched."""

    hidden: Tensor  # of the rows that are sampled after
    rows: Tensor
    slots: Tensor  # of those
    scores: Sequence[Scores] = ()
    verified: Verified | None = None  # if there is a draft layer
    draft: Callable[[], None] = lambda: None  # launches that


class Runner:
    """Each decoding request has so many `drafts` in a step."""

    def __init__(self, model: Model, cache: CachePools, drafts: int = 0) -> None:
        self.model, self.cache, self.drafts = model, cache, drafts
        self._sampler = Sampler(cache.slots, model.vocab_size, model.device)
        self._table = TokenTable(model.vocab_size, cache.slots, drafts, model.device)
        self._drafter = Drafter(model, cache, self._table.drafts) if model.draft else None
        self._graphs: DecodeGraphs[Any] | None = None
        # The hot rows' totals, on the host, as of a recent step.
        self.rows_selected = torch.zeros(2, dtype=torch.int64, pin_memory=cache.memory.is_cuda)

    def capture_graphs(self, max_model_len: int) -> None:
        layout, drafter = self.cache.layout, self._drafter
        pages = layout.pages_for(max_model_len + draft_room(self.drafts))
        table = torch.zeros(self.cache.slots, pages, dtype=torch.int32, device=self.model.device)

        def forward(numbers: Tensor, batch: Batch) -> Tensor | Verified:
            run = drafter.verify if drafter else self.model.forward
            return run(self._table[numbers], self.model.begin(batch, self.cache))

        sequel: Callable[[Any], None] | None = drafter.draft if drafter else None
        self._graphs = DecodeGraphs(forward, table, layout.page_size, 1 + self.drafts, sequel)

    @torch.inference_mode()
    def launch(
        self, plan: StepPlan, on_layers: OnLayers | None = None, masked: MaskedDraws | None = None
    ) -> Launched:
        """Queue the step. On a GPU nothing here waits for the device."""
        cache, ranks, inputs = self.cache, self.model.ranks, self._table.lay_out(plan)
        self._ready_slots(plan)
        only_decodes = plan[-1].decoding and len(inputs.rows) == len(inputs.numbers)
        ran = self._replay(inputs) if self._graphs and only_decodes else None
        ran = ran or self._launch_kernels(plan, inputs, on_layers)
        self._save_states(w for w in plan if not (w.save_offset or (w.decoding and self.drafts)))

        samples = accepted = None
        late: Sequence[Tensor] = ()
        ids = ran.rows.new_empty(len(ran.rows), dtype=torch.int64)
        if draws := [work.draw for work in plan if work.draw]:
            logits = self.model.logits(ran.hidden)
            if ranks.rank == 0:  # alone, since two ranks could round a draw differently
                draws = masked() if masked else draws
                draws = with_drafts(draws, plan, self.drafts) if self.drafts else draws
                samples = self._sampler.sample(logits, draws, inputs.slots.tolist())
                ids = samples.ids
                if masked and (rows := [row for row, draw in enumerate(draws) if draw is LATE]):
                    late = logits[upload([np.array(rows)], logits.device)[0]].unbind()
            self._table.latest[ran.slots] = ranks.broadcast(ids, 0)
        if self._drafter and ran.verified:
            ran.verified.following[ran.rows] = ids
            accepted = self._drafter.accept(ran.verified, plan, samples)
        if cache.hot:
            self.rows_selected.copy_(cache.hot.totals, non_blocking=True)
        samples = samples and samples.to_host()
        launched = Launched(samples, draws, self.mark(), ran.scores, accepted, late)
        ran.draft()
        if ran.verified and not only_decodes:  # a prompt's draft cache is handed over too
            return launched._replace(wait=self.mark())
        return launched

    @torch.inference_mode()
    def draw_late(self, works: Sequence[Work], logits: Sequence[Tensor]) -> Launched:
        """The other ranks take no part: the host reads these tokens before any step uses them."""
        draws, slots = [work.draw for work in works if work.draw], [work.slot for work in works]
        samples = self._sampler.sample(torch.stack(list(logits)), draws, slots)
        return Launched(samples.to_host(), draws, self.mark())

    def run(self, plan: StepPlan, on_layers: OnLayers | None = None) -> list[Token | None]:
        return self.launch(plan, on_layers).read()

    def spread(self, pages: Sequence[int], slot: int) -> None:
        if self.model.ranks.size > 1:
            spread(self.cache, self.model.ranks, pages, slot)

    def stop(self) -> None:
        """There will be no more steps."""

    def mark(self) -> Wait:
        """For all that has been launched so far."""
        if self.model.device.type == "cpu":
            return lambda: None
        return torch.cuda.current_stream().record_event().synchronize

    def _ready_slots(self, plan: StepPlan) -> None:
        cache = self.cache
        restored = [(cache.slots + w.restore, w.slot) for w in plan if w.restore is not None]
        cache.copy_states(restored)
        if self.drafts:
            self._save_states(work for work in plan if work.decoding)
        if cache.hot:
            for work in plan:
                if work.first_decoding:
                    cache.hot.forget(work.slot)

    def _save_states(self, works: Iterable[Work]) -> None:
        cache = self.cache
        cache.copy_states([(w.slot, cache.slots + w.save) for w in works if w.save is not None])

    def _replay(self, inputs: Inputs) -> _Forwarded:
        assert self._graphs
        result, draft = self._graphs.replay(inputs.numbers, inputs.spans)
        rows, slots = upload([inputs.rows, inputs.slots], self.model.device)
        if self._drafter:
            return _Forwarded(result.hidden[: len(rows)], rows, slots, (), result, draft)
        return _Forwarded(result[: len(rows)], rows, slots)

    def _launch_kernels(
        self, plan: StepPlan, inputs: Inputs, on_layers: OnLayers | None
    ) -> _Forwarded:
        model, drafter, sampled = self.model, self._drafter, len(inputs.rows)
        batch = Batch.build(inputs.spans, self.cache.layout.page_size, model.device)
        scored = scored_rows(plan, inputs.ends)
        arrays = inputs.numbers, np.concatenate([inputs.rows, *scored]), inputs.slots
        numbers, wanted, slots = upload(arrays, model.device)
        after = (lambda layers: on_layers(layers, self.mark())) if on_layers else None
        ids, step = self._table[numbers], model.begin(batch, self.cache, self._saves(plan, batch))
        verified = drafter.verify(ids, step, after) if drafter else None
        hidden = verified.hidden[wanted] if verified else model.forward(ids, step, wanted, after)
        scores = score(model, hidden[sampled:], plan) if scored else ()
        ran = _Forwarded(hidden[:sampled], wanted[:sampled], slots, scores, verified)
        if not (drafter and verified):
            return ran
        after_chunks = np.array([work.following for work in plan])
        lasts, following = upload([inputs.ends - 1, after_chunks], ids.device)
        verified.following[lasts] = following.long()
        return ran._replace(draft=partial(drafter.draft, verified))

    def _saves(self, plan: StepPlan, batch: Batch) -> Saves | None:
        chunks = [work for work in plan if not work.decoding]
        if not batch.prefill or not any(work.save_offset for work in chunks):
            return None
        states = [self.cache.slots + (work.save or 0) for work in chunks]
        return Saves(batch.prefill, [work.save_offset for work in chunks], states)
