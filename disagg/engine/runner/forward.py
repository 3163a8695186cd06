"""The model's forward pass: a CUDA graph for a decode-only step, piecewise graphs for another short
one, and eager otherwise."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import AUTO_MOST_TOKENS, StepPlan, draft_room
from disagg.engine.runner.cuda_graphs import DecodeGraphs
from disagg.engine.runner.inputs import Inputs, TokenTable
from disagg.engine.runner.piecewise_graphs import PiecewiseGraphs, sizes_for
from disagg.engine.sampling.prompt_logprobs import Scores, score, scored_rows
from disagg.engine.speculative.proposer import Proposer
from disagg.engine.speculative.verifier import TargetOutput, Verifier
from disagg.kv_cache.pools import CachePools
from disagg.models.model import Model
from disagg.models.step import Snapshots, Step
from disagg_kernels.batch import Batch, upload
from disagg_kernels.fixed_batch import FixedPageTable

# Told each time that more layers have been launched.
AfterLayers = Callable[[int], None]


class Speculation(NamedTuple):
    """What speculative decoding has left to do once a step is sampled."""

    target: TargetOutput
    rows: Tensor | slice  # of its tokens, those that are sampled after
    propose: Callable[[], None]  # launches the proposer


class ForwardOutput(NamedTuple):
    logits: Tensor | None  # of the rows that are sampled after; only the driver's have columns
    slots: Tensor  # of those
    scores: Sequence[Scores] = ()
    speculation: Speculation | None = None


class ForwardPass:
    def __init__(
        self, model: Model, cache: CachePools, table: TokenTable, verifier: Verifier
    ) -> None:
        self._model, self._cache, self._table, self._verifier = model, cache, table, verifier
        self._proposer = Proposer(model, cache, table.drafts)
        self._graphs: dict[int, DecodeGraphs[Any]] = {}  # by the draft tokens of each request
        self._piecewise: PiecewiseGraphs | None = None

    def capture_piecewise(self, most_tokens: int) -> None:
        if sizes := sizes_for(self._model, most_tokens):
            self._piecewise = PiecewiseGraphs(self._model, self._cache, sizes)

    @torch.inference_mode()
    def capture_graphs(self, max_model_len: int, depths: Collection[int] = (0,)) -> None:
        """For decode steps with each of these numbers of draft tokens. Where there is a choice of
        them, large batches have none."""
        model, cache = self._model, self._cache
        pages = cache.layout.pages_for(max_model_len + draft_room(max(depths)))
        table = FixedPageTable(cache.slots, pages, model.device)
        pool = torch.cuda.graph_pool_handle()
        # Or each graph would keep logits of its own.
        rows = 0 if model.has_draft else cache.slots
        shared = torch.empty(rows, model.vocab_size * model.ranks.is_driver, device=model.device)

        def decode(numbers: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
            assert batch.decode
            hidden = model.forward(self._ids(numbers, batch, 0), model.begin(batch, cache))
            logits = model.logits(hidden)
            return shared[: len(logits)].copy_(logits), batch.decode.slots.long()

        def verify(depth: int, numbers: Tensor, batch: Batch) -> tuple[TargetOutput, Tensor]:
            assert batch.decode
            ids, step = self._ids(numbers, batch, depth), model.begin(batch, cache)
            target = self._verifier.verify(ids, step, depth, model.forward)
            return target, batch.decode.slots[:, None].expand(-1, 1 + depth).long().flatten()

        def propose(result: tuple[TargetOutput, Tensor]) -> None:
            self._proposer.propose(result[0])

        for depth in sorted(depths, reverse=True):
            most = AUTO_MOST_TOKENS // (1 + depth) if depth and len(depths) > 2 else cache.slots
            common: dict[str, Any] = dict(
                page_table=table, page_size=cache.layout.page_size, pool=pool, most=most
            )
            self._graphs[depth] = (
                DecodeGraphs(partial(verify, depth), **common, length=1 + depth, sequel=propose)
                if depth or model.has_draft
                else DecodeGraphs(decode, **common)
            )

    def launch(
        self, plan: StepPlan, inputs: Inputs, spare_rows: int, after_layers: AfterLayers | None
    ) -> ForwardOutput:
        """Launches the model and its head. The logits are valid until the next launch."""
        graphs = self._graphs.get(inputs.depth)
        if not (graphs and inputs.only_decodes and graphs.fits(inputs)) or spare_rows:
            return self._launch_kernels(plan, inputs, spare_rows, after_layers)
        ((result, slots), sequel), count = graphs.replay(inputs), len(inputs.rows)
        if isinstance(result, Tensor):
            return ForwardOutput(result[:count], slots[:count])
        logits = self._model.logits(result.hidden[:count]) if count else None
        return ForwardOutput(logits, slots[:count], (), Speculation(result, slice(count), sequel))

    def _launch_kernels(
        self, plan: StepPlan, inputs: Inputs, spare_rows: int, after: AfterLayers | None
    ) -> ForwardOutput:
        model, count, depth = self._model, len(inputs.rows), inputs.depth
        spans = self._table.spans(plan, inputs)
        batch = Batch.build(spans, self._cache.layout.page_size, model.device)
        scored = scored_rows(plan, inputs.ends)
        arrays = inputs.numbers, np.concatenate([inputs.rows, *scored]), inputs.slots
        numbers, wanted, slots = upload(arrays, model.device)
        step = model.begin(batch, self._cache, self._snapshots(plan, batch), spare_rows)
        ids = self._ids(numbers, batch, depth)
        speculation = None
        if depth or model.has_draft:
            target = self._verifier.verify(ids, step, depth, partial(self._forward, after))
            after_chunks = np.array([work.following for work in plan])
            lasts, following = upload([inputs.ends - 1, after_chunks], model.device)
            target.following[lasts] = following.long()
            propose = partial(self._proposer.propose, target)
            speculation, hidden = (
                Speculation(target, wanted[:count], propose),
                target.hidden[wanted],
            )
        else:
            hidden = self._forward(after, ids, step, wanted)
        scores = score(model, hidden[count:], plan) if scored else ()
        return ForwardOutput(
            model.logits(hidden[:count]) if count else None, slots, scores, speculation
        )

    def _forward(
        self, after: AfterLayers | None, ids: Tensor, step: Step, wanted: Tensor | None = None
    ) -> Tensor:
        graphs = self._piecewise
        carried = graphs.run(ids, step, after) if graphs and graphs.fits(step) else ()
        return self._model.forward(ids, step, wanted, after, carried)

    def _ids(self, numbers: Tensor, batch: Batch, depth: int) -> Tensor:
        """Only the driver has n-gram drafts, and a decode's token may be known only to the last
        pipeline stage, which sampled it."""
        ids, ranks = self._table[numbers], self._model.ranks
        if depth and not self._model.has_draft:
            ranks.broadcast(ids, 0)
        return ranks.pipeline.broadcast(ids, ranks.pipeline.size - 1) if batch.decode else ids

    def _snapshots(self, plan: StepPlan, batch: Batch) -> Snapshots | None:
        chunks = [work for work in plan if not work.decoding]
        if not batch.prefill or not any(work.save_offset for work in chunks):
            return None
        states = [self._cache.slots + (work.save or 0) for work in chunks]
        return Snapshots(batch.prefill, [work.save_offset for work in chunks], states)
