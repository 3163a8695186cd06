"""Runs a step plan on one device."""

from itertools import accumulate, chain

import numpy as np
import torch

from disagg.cache.pools import CachePools
from disagg.engine.plan import StepPlan
from disagg.engine.request import Token
from disagg.engine.sampler import Sampler, Samples
from disagg.models.model import Model
from disagg_kernels.batch import Batch, Span, upload


class Runner:
    def __init__(self, model: Model, cache: CachePools) -> None:
        self.model, self.cache = model, cache
        self._sampler = Sampler(cache.slots, model.vocab_size, model.device)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Samples | None:
        """Queue the step. On a GPU nothing here waits for the device."""
        device = self.model.device
        spans = [Span(w.cached, len(w.tokens), w.pages, w.slot, w.decoding) for w in plan]
        batch = Batch.build(spans, self.cache.layout.page_size, device)
        ends = accumulate(span.length for span in spans)
        last = [end - 1 for end, work in zip(ends, plan, strict=True) if work.draw]
        tokens = np.fromiter(chain.from_iterable(work.tokens for work in plan), np.int32)
        token_ids, rows = upload([tokens, np.array(last)], device)
        hidden = self.model.forward(token_ids, batch, self.cache)
        if not last:
            return None
        draws, slots = [w.draw for w in plan if w.draw], [w.slot for w in plan if w.draw]
        return self._sampler.sample(self.model.logits(hidden.index_select(0, rows)), draws, slots)

    def run(self, plan: StepPlan) -> list[Token | None]:
        """A token for each draw, None if its logits were not finite. The cache is then settled."""
        samples = self.launch(plan)
        if samples:
            return samples.read([work.draw for work in plan if work.draw])
        if self.model.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return []
