"""The model's forward pass: a CUDA graph for a decode-only step, which samples too; a prompt's
graph or piecewise ones for another short step; and eager otherwise."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import AUTO_MOST_TOKENS, UNREAD, StepPlan, draft_room
from disagg.engine.runner.cuda_graphs import DecodeGraphs
from disagg.engine.runner.inputs import Inputs, TokenTable
from disagg.engine.runner.outputs import ForwardOutput, Speculation
from disagg.engine.runner.piecewise_graphs import PiecewiseGraphs, sizes_for
from disagg.engine.runner.prompt_graphs import PromptGraphs, serves
from disagg.engine.sampling.prompt_logprobs import score, scored_rows
from disagg.engine.sampling.sampler import Sampler, Samples
from disagg.engine.speculative.proposer import Proposer
from disagg.engine.speculative.verifier import Verifier, with_drafts
from disagg.kv_cache.pools import CachePools
from disagg.models.model import Model
from disagg.models.step import Snapshots, Step
from disagg_kernels.batch import Batch, Sequences, upload
from disagg_kernels.fixed_batch import FixedPageTable

# Told each time that more layers have been launched.
AfterLayers = Callable[[int], None]


class ForwardPass:
    def __init__(
        self, model: Model, cache: CachePools, table: TokenTable, sampler: Sampler
    ) -> None:
        self._model, self._cache, self._table, self._sampler = model, cache, table, sampler
        self._verifier, self._proposer = Verifier(model), Proposer(model, cache, table.drafts)
        self._graphs: dict[int, DecodeGraphs] = {}  # by the draft tokens of each request
        self._piecewise: PiecewiseGraphs | None = None
        self._prompts: PromptGraphs | None = None

    def capture_short_steps(self, most_tokens: int) -> None:
        if sizes := sizes_for(self._model, most_tokens):
            self._piecewise = PiecewiseGraphs(self._model, self._cache, sizes)
            if serves(self._model):
                self._prompts = PromptGraphs(self._model, self._cache, sizes)

    @torch.inference_mode()
    def capture_graphs(self, max_model_len: int, depths: Collection[int] = (0,)) -> None:
        """For decode steps with each of these numbers of draft tokens. Where there is a choice of
        them, large batches have none."""
        model, cache = self._model, self._cache
        pages = cache.layout.pages_for(max_model_len + draft_room(max(depths)))
        table = FixedPageTable(cache.slots, pages, model.device)
        pool, page_size = torch.cuda.graph_pool_handle(), cache.layout.page_size
        for depth in sorted(depths, reverse=True):
            most = AUTO_MOST_TOKENS // (1 + depth) if depth and len(depths) > 2 else cache.slots
            step = partial(self._decode_and_sample, depth)
            self._graphs[depth] = DecodeGraphs(step, table, page_size, pool, most, 1 + depth)

    def launch(
        self, plan: StepPlan, inputs: Inputs, spare_rows: int, after_layers: AfterLayers | None
    ) -> ForwardOutput:
        """Launches the model and its head. The output is valid until the next launch. A graph also
        samples, for every draw that has no mask."""
        graphs = self._graphs.get(inputs.depth)
        if not (graphs and inputs.only_decodes and graphs.fits(inputs)) or spare_rows:
            return self._launch_kernels(plan, inputs, spare_rows, after_layers)
        _, graph, output = graphs.fill(inputs)
        if self._model.ranks.is_driver:
            assert output.samples
            draws = [d if d and d.mask is None else UNREAD for d in inputs.decodes.draws]
            draws = with_drafts(draws, plan, inputs.depth)
            self._sampler.fill(len(output.samples.ids), draws, inputs.slots.tolist())
        graph.replay()
        return output

    def _decode_and_sample(self, depth: int, numbers: Tensor, batch: Batch) -> ForwardOutput:
        """A graph's step. It samples after every token, padding too."""
        model, decode, samples = self._model, batch.decode, None
        assert decode
        ids, step = self._ids(numbers, batch), model.begin(batch, self._cache)
        speculation = self._verify(ids, step, depth, model.forward)
        logits = model.logits(
            speculation.target.hidden if speculation else model.forward(ids, step)
        )
        if model.ranks.is_driver:
            samples = self._sampler.launch(logits, self._sampler.fixed(len(ids)))
        self._complete(decode, speculation, slice(len(ids)), decode.slots, len(decode), samples)
        return ForwardOutput(logits, (), speculation, samples)

    def _launch_kernels(
        self, plan: StepPlan, inputs: Inputs, spare_rows: int, after: AfterLayers | None
    ) -> ForwardOutput:
        model, count, depth = self._model, len(inputs.rows), inputs.depth
        # First of all, so that the GPU works while the host describes the batch.
        carried = self._prompts.run(plan) if self._prompts and self._prompts.fits(plan) else ()
        if carried and after:
            after(model.layers.stop - 1)
        spans, forward = self._table.spans(plan, inputs), partial(self._forward, after, carried)
        scored, page_size = scored_rows(plan, inputs.ends), self._cache.layout.page_size
        arrays = inputs.numbers, np.concatenate([inputs.rows, *scored]), inputs.slots
        batch, (numbers, wanted, slots) = Batch.build_with(spans, page_size, model.device, *arrays)
        step = model.begin(batch, self._cache, self._snapshots(plan, batch), spare_rows)
        ids = self._ids(numbers, batch)
        if speculation := self._verify(ids, step, depth, forward):
            after_chunks = np.array([work.following for work in plan])
            lasts, following = upload([inputs.ends - 1, after_chunks], model.device)
            speculation.target.following[lasts] = following.long()
            hidden = speculation.target.hidden[wanted]
        else:
            hidden = forward(ids, step, wanted)
        scores = score(model, hidden[count:], plan) if scored else ()
        logits = model.logits(hidden[:count]) if count else None
        sampled = wanted[:count], slots, inputs.verified
        complete = partial(self._complete, batch.decode, speculation, *sampled)
        return ForwardOutput(logits, scores, speculation, None, complete)

    def _verify(
        self, ids: Tensor, step: Step, depth: int, forward: Callable[[Tensor, Step], Tensor]
    ) -> Speculation | None:
        """Launches the model, if the step has draft tokens or an MTP layer must see it."""
        if not (depth or self._model.has_draft):
            return None
        target = self._verifier.verify(ids, step, depth, forward)
        return Speculation(target, partial(self._proposer.propose, target))

    def _complete(
        self,
        decode: Sequences | None,
        speculation: Speculation | None,
        rows: Tensor | slice,
        slots: Tensor,
        decodes: int,
        samples: Samples | None,
    ) -> None:
        """Passes on the tokens that were sampled after these rows. A step with draft tokens is read
        by the host before the next is planned, so that one needs none of them from the device."""
        if samples and not (speculation and speculation.target.depth):
            self._table.latest[slots] = samples.ids
        if speculation:
            self._verifier.accept(speculation.target, rows, decodes, samples)
        if decode and self._cache.uncommitted:
            self._cache.uncommitted.accepted[decode.slots] = decode.kept

    def _forward(
        self,
        after: AfterLayers | None,
        carried: Sequence[Tensor],
        ids: Tensor,
        step: Step,
        wanted: Tensor | None = None,
    ) -> Tensor:
        if not carried and self._piecewise and self._piecewise.fits(step):
            carried = self._piecewise.run(ids, step, after)
        return self._model.forward(ids, step, wanted, after, carried)

    def _ids(self, numbers: Tensor, batch: Batch) -> Tensor:
        """A decode's tokens may be known only to the driver rank, which sampled or drafted them."""
        ids, ranks = self._table[numbers], self._model.ranks
        if batch.decode:
            if self._model.has_head:
                ranks.broadcast(ids, 0)
            ranks.pipeline.broadcast(ids, ranks.pipeline.size - 1)
        return ids

    def _snapshots(self, plan: StepPlan, batch: Batch) -> Snapshots | None:
        chunks = [work for work in plan if not work.decoding]
        if not batch.prefill or not any(work.save_offset for work in chunks):
            return None
        states = [self._cache.slots + (work.save or 0) for work in chunks]
        return Snapshots(batch.prefill, [work.save_offset for work in chunks], states)
