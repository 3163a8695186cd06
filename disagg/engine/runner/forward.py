"""Launches the model's part of a step: as a graph if it only decodes, or else kernel by kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import StepPlan, draft_room
from disagg.engine.runner.cuda_graphs import DecodeGraphs
from disagg.engine.runner.inputs import Inputs, TokenTable
from disagg.engine.sampling.prompt_logprobs import Scores, score, scored_rows
from disagg.engine.speculative.proposer import Drafter, Verified
from disagg.kv_cache.pools import CachePools
from disagg.models.model import Model
from disagg.models.step import Snapshots
from disagg_kernels.batch import Batch, upload

# Told each time that more layers have been launched.
AfterLayers = Callable[[int], None]


class Drafting(NamedTuple):
    verified: Verified
    rows: Tensor  # of its tokens, those that are sampled after
    launch: Callable[[], None]  # the draft layer


class Forwarded(NamedTuple):
    logits: Tensor | None  # of the rows that are sampled after, if there are any
    slots: Tensor  # of those
    scores: Sequence[Scores] = ()
    drafting: Drafting | None = None


class ForwardPass:
    def __init__(
        self, model: Model, cache: CachePools, table: TokenTable, drafter: Drafter | None
    ) -> None:
        self._model, self._cache, self._table, self._drafter = model, cache, table, drafter
        self._graphs: DecodeGraphs[Any] | None = None

    @torch.inference_mode()
    def capture_graphs(self, max_model_len: int) -> None:
        model, cache, drafter, depth = self._model, self._cache, self._drafter, self._table.depth
        pages = cache.layout.pages_for(max_model_len + draft_room(depth))
        table = torch.zeros(cache.slots, pages, dtype=torch.int32, device=model.device)
        capture = partial(DecodeGraphs, page_table=table, page_size=cache.layout.page_size)

        def verify(numbers: Tensor, batch: Batch) -> Verified:
            assert drafter
            return drafter.verify(self._table[numbers], model.begin(batch, cache))

        if drafter:
            self._graphs = capture(verify, length=1 + depth, sequel=drafter.draft)
            return
        # Or each graph would keep logits of its own.
        shared = torch.empty(cache.slots, model.vocab_size, device=model.device)

        def decode(numbers: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
            assert batch.decode
            logits = model.logits(model.forward(self._table[numbers], model.begin(batch, cache)))
            return shared[: len(logits)].copy_(logits), batch.decode.slots.long()

        self._graphs = capture(decode)

    def launch(self, plan: StepPlan, inputs: Inputs, after_layers: AfterLayers | None) -> Forwarded:
        """The logits are valid until the next launch."""
        if not (self._graphs and inputs.only_decodes):
            return self._launch_kernels(plan, inputs, after_layers)
        (result, sequel), count = (
            self._graphs.replay(inputs.numbers, inputs.spans),
            len(inputs.rows),
        )
        if not self._drafter:
            return Forwarded(*(column[:count] for column in result))
        rows, slots = upload([inputs.rows, inputs.slots], self._model.device)
        logits = self._model.logits(result.hidden[:count])
        return Forwarded(logits, slots, drafting=Drafting(result, rows, sequel))

    def _launch_kernels(
        self, plan: StepPlan, inputs: Inputs, after: AfterLayers | None
    ) -> Forwarded:
        model, drafter, count = self._model, self._drafter, len(inputs.rows)
        batch = Batch.build(inputs.spans, self._cache.layout.page_size, model.device)
        scored = scored_rows(plan, inputs.ends)
        arrays = inputs.numbers, np.concatenate([inputs.rows, *scored]), inputs.slots
        numbers, wanted, slots = upload(arrays, model.device)
        ids, step = self._table[numbers], model.begin(batch, self._cache, self._saves(plan, batch))
        drafting = None
        if drafter:
            verified = drafter.verify(ids, step, after)
            after_chunks = np.array([work.following for work in plan])
            lasts, following = upload([inputs.ends - 1, after_chunks], model.device)
            verified.following[lasts] = following.long()
            drafting = Drafting(verified, wanted[:count], partial(drafter.draft, verified))
            hidden = verified.hidden[wanted]
        else:
            hidden = model.forward(ids, step, wanted, after)
        scores = score(model, hidden[count:], plan) if scored else ()
        return Forwarded(model.logits(hidden[:count]) if count else None, slots, scores, drafting)

    def _saves(self, plan: StepPlan, batch: Batch) -> Snapshots | None:
        chunks = [work for work in plan if not work.decoding]
        if not batch.prefill or not any(work.save_offset for work in chunks):
            return None
        states = [self._cache.slots + (work.save or 0) for work in chunks]
        return Snapshots(batch.prefill, [work.save_offset for work in chunks], states)
