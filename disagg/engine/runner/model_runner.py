"""Runs a step plan on one device."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.distributed.page_gather import gather_pages
from disagg.engine.plan import LATE, Draw, StepPlan, Work
from disagg.engine.request import Token
from disagg.engine.runner.forward import ForwardPass
from disagg.engine.runner.inputs import TokenTable
from disagg.engine.sampling.prompt_logprobs import Scores
from disagg.engine.sampling.sampler import Sampler, Samples
from disagg.engine.speculative.proposer import Accepted, Drafter, with_drafts
from disagg.kv_cache.pools import CachePools
from disagg.models.model import Model
from disagg_kernels.batch import upload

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


class ModelRunner:
    """Each decoding request has so many `drafts` in a step."""

    def __init__(self, model: Model, cache: CachePools, drafts: int = 0) -> None:
        self.model, self.cache, self.drafts = model, cache, drafts
        self._sampler = Sampler(cache.slots, model.vocab_size, model.device, model.pick_tokens)
        self._table = TokenTable(model.vocab_size, cache.slots, drafts, model.device)
        self._drafter = Drafter(model, cache, self._table.drafts) if model.draft else None
        self.forward = ForwardPass(model, cache, self._table, self._drafter)
        self._stream = torch.cuda.current_stream() if cache.memory.is_cuda else None
        # The hot rows' totals, on the host, as of a recent step.
        self.rows_selected = torch.zeros(2, dtype=torch.int64, pin_memory=cache.memory.is_cuda)

    @torch.inference_mode()
    def launch(
        self, plan: StepPlan, on_layers: OnLayers | None = None, masked: MaskedDraws | None = None
    ) -> Launched:
        """Queue the step. On a GPU nothing here waits for the device."""
        cache, ranks, inputs = self.cache, self.model.ranks, self._table.lay_out(plan)
        self._ready_slots(plan)
        after_layers = (lambda layers: on_layers(layers, self.mark())) if on_layers else None
        logits, slots, scores, drafting = self.forward.launch(plan, inputs, after_layers)
        self._save_states(w for w in plan if not (w.save_offset or (w.decoding and self.drafts)))

        samples = accepted = None
        draws, late = [work.draw for work in plan if work.draw], list[Tensor]()
        if logits is not None:
            if ranks.rank == 0:  # alone, since two ranks could round a draw differently
                draws = masked() if masked else draws
                draws = with_drafts(draws, plan, self.drafts) if self.drafts else draws
                samples = self._sampler.sample(logits, draws, inputs.slots.tolist())
                if masked and (rows := [row for row, draw in enumerate(draws) if draw is LATE]):
                    late += logits[upload([np.array(rows)], logits.device)[0]].unbind()
            ids = samples.ids if samples else slots.new_empty(len(slots), dtype=torch.int64)
            self._table.latest[slots] = ranks.broadcast(ids, 0)
            if drafting:
                drafting.verified.following[drafting.rows] = ids
        if self._drafter and drafting:
            accepted = self._drafter.accept(drafting.verified, plan, samples)
        if cache.device_buffer:
            self.rows_selected.copy_(cache.device_buffer.totals, non_blocking=True)
        samples = samples and samples.to_host()
        launched = Launched(samples, draws, self.mark(), scores, accepted, late)
        if drafting:
            drafting.launch()
            if not inputs.only_decodes:  # a prompt's draft cache is handed over too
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

    def gather_pages(self, pages: Sequence[int], slot: int) -> None:
        if self.model.ranks.size > 1:
            gather_pages(self.cache, self.model.ranks, pages, slot)

    def stop(self) -> None:
        """There will be no more steps."""

    def mark(self) -> Wait:
        """For all that has been launched so far."""
        return self._stream.record_event().synchronize if self._stream else lambda: None

    def _ready_slots(self, plan: StepPlan) -> None:
        cache = self.cache
        restored = [(cache.slots + w.restore, w.slot) for w in plan if w.restore is not None]
        cache.copy_states(restored)
        if self.drafts:
            self._save_states(work for work in plan if work.decoding)
        if cache.device_buffer:
            for work in plan:
                if work.first_decoding:
                    cache.device_buffer.forget(work.slot)

    def _save_states(self, works: Iterable[Work]) -> None:
        cache = self.cache
        cache.copy_states([(w.slot, cache.slots + w.save) for w in works if w.save is not None])
