"""The model's forward pass: a CUDA graph for a decode-only step, and eager otherwise."""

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
from disagg.engine.speculative.proposer import Proposer
from disagg.engine.speculative.verifier import TargetOutput, Verifier
from disagg.kv_cache.pools import CachePools
from disagg.models.model import Model
from disagg.models.step import Snapshots
from disagg_kernels.batch import Batch, upload
from disagg_kernels.fixed_batch import FixedPageTable

# Told each time that more layers have been launched.
AfterLayers = Callable[[int], None]


class Speculation(NamedTuple):
    """What speculative decoding has left to do once a step is sampled."""

    target: TargetOutput
    rows: Tensor  # of its tokens, those that are sampled after
    propose: Callable[[], None]  # launches the MTP layer


class ForwardOutput(NamedTuple):
    logits: Tensor | None  # of the rows that are sampled after; only the driver's have columns
    slots: Tensor  # of those
    scores: Sequence[Scores] = ()
    speculation: Speculation | None = None


class ForwardPass:
    def __init__(
        self,
        model: Model,
        cache: CachePools,
        table: TokenTable,
        verifier: Verifier,
        proposer: Proposer | None,
    ) -> None:
        self._model, self._cache, self._table = model, cache, table
        self._verifier, self._proposer = verifier, proposer
        self._graphs: DecodeGraphs[Any] | None = None

    @torch.inference_mode()
    def capture_graphs(self, max_model_len: int) -> None:
        model, cache, proposer = self._model, self._cache, self._proposer
        depth = self._table.depth
        pages = cache.layout.pages_for(max_model_len + draft_room(depth))
        table = FixedPageTable(cache.slots, pages, model.device)
        capture = partial(DecodeGraphs, page_table=table, page_size=cache.layout.page_size)

        def verify(numbers: Tensor, batch: Batch) -> TargetOutput:
            return self._verifier.verify(self._ids(numbers, batch), model.begin(batch, cache))

        if proposer:
            self._graphs = capture(verify, length=1 + depth, sequel=proposer.propose)
            return
        # Or each graph would keep logits of its own.
        shared = torch.empty(
            cache.slots, model.vocab_size * model.ranks.is_driver, device=model.device
        )

        def decode(numbers: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
            assert batch.decode
            hidden = model.forward(self._ids(numbers, batch), model.begin(batch, cache))
            logits = model.logits(hidden)
            return shared[: len(logits)].copy_(logits), batch.decode.slots.long()

        self._graphs = capture(decode)

    def launch(
        self, plan: StepPlan, inputs: Inputs, spare_rows: int, after_layers: AfterLayers | None
    ) -> ForwardOutput:
        """Launches the model and its head. The logits are valid until the next launch."""
        if not (self._graphs and inputs.only_decodes) or spare_rows:
            return self._launch_kernels(plan, inputs, spare_rows, after_layers)
        result, sequel = self._graphs.replay(inputs)
        count = len(inputs.rows)
        if not self._proposer:
            return ForwardOutput(*(column[:count] for column in result))
        rows, slots = upload([inputs.rows, inputs.slots], self._model.device)
        logits = self._model.logits(result.hidden[:count]) if count else None
        return ForwardOutput(logits, slots, speculation=Speculation(result, rows, sequel))

    def _launch_kernels(
        self, plan: StepPlan, inputs: Inputs, spare_rows: int, after: AfterLayers | None
    ) -> ForwardOutput:
        model, proposer, count = self._model, self._proposer, len(inputs.rows)
        spans = self._table.spans(plan, inputs)
        batch = Batch.build(spans, self._cache.layout.page_size, model.device)
        scored = scored_rows(plan, inputs.ends)
        arrays = inputs.numbers, np.concatenate([inputs.rows, *scored]), inputs.slots
        numbers, wanted, slots = upload(arrays, model.device)
        step = model.begin(batch, self._cache, self._snapshots(plan, batch), spare_rows)
        ids = self._ids(numbers, batch)
        speculation = None
        if proposer:
            target = self._verifier.verify(ids, step, after)
            after_chunks = np.array([work.following for work in plan])
            lasts, following = upload([inputs.ends - 1, after_chunks], model.device)
            target.following[lasts] = following.long()
            speculation = Speculation(target, wanted[:count], partial(proposer.propose, target))
            hidden = target.hidden[wanted]
        else:
            hidden = model.forward(ids, step, wanted, after)
        scores = score(model, hidden[count:], plan) if scored else ()
        return ForwardOutput(
            model.logits(hidden[:count]) if count else None, slots, scores, speculation
        )

    def _ids(self, numbers: Tensor, batch: Batch) -> Tensor:
        """A decode's token may be known only to the last pipeline stage, which sampled it."""
        ids, pipeline = self._table[numbers], self._model.ranks.pipeline
        return pipeline.broadcast(ids, pipeline.size - 1) if batch.decode else ids

    def _snapshots(self, plan: StepPlan, batch: Batch) -> Snapshots | None:
        chunks = [work for work in plan if not work.decoding]
        if not batch.prefill or not any(work.save_offset for work in chunks):
            return None
        states = [self._cache.slots + (work.save or 0) for work in chunks]
        return Snapshots(batch.prefill, [work.save_offset for work in chunks], states)
