"""The model runner: launches a step's forward pass and its sampling on one device."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import DEFERRED, NO_PADDING, Draw, Padding, StepPlan, Work
from disagg.engine.request import Token
from disagg.engine.runner.forward import ForwardPass
from disagg.engine.runner.inputs import Inputs, TokenTable
from disagg.engine.runner.outputs import ForwardOutput
from disagg.engine.sampling.prompt_logprobs import Scores
from disagg.engine.sampling.sampler import HostSamples, Sampler, Samples
from disagg.engine.speculative.verifier import Accepted, with_drafts
from disagg.kv_cache.mover import Mover
from disagg.kv_cache.moves import Move, Outcome
from disagg.kv_cache.pools import CachePools
from disagg.models.model import Model
from disagg_kernels.batch import upload

# A point in the device's stream of work. A CPU has always passed it.
Marker = torch.cuda.Event | torch.cpu.Event


class Forward(NamedTuple):
    """A forward pass that has been launched. It must be sampled before the next is launched."""

    plan: StepPlan
    inputs: Inputs
    output: ForwardOutput
    layer_markers: list[tuple[int, Marker]]  # each after so many layers


class StepOutput(NamedTuple):
    """The results of a launched step, on their way to the host."""

    samples: HostSamples | None
    end: Marker
    scores: Sequence[Scores] = ()
    accepted: Accepted | None = None
    deferred_logits: Mapping[int, Tensor] = MappingProxyType({})  # of each DEFERRED draw, by slot

    def finished(self) -> bool:
        return self.end.query()

    def read(self) -> list[Token | None]:
        """A token for each work that samples, or None if its logits were not finite. It waits for
        this step alone, whose KV cache is then written, except for that of draft tokens."""
        self.end.synchronize()
        for slab in self.scores:
            slab.deliver()
        tokens = self.samples.read() if self.samples else []
        return self.accepted.gather(tokens) if self.accepted and tokens else tokens


class ModelRunner:
    """Launches steps, in which each decoding request has up to `drafts` draft tokens. On a GPU,
    no method but `run` waits for the device."""

    def __init__(self, model: Model, cache: CachePools, drafts: int = 0) -> None:
        self.model, self.cache, self.drafts = model, cache, drafts
        self.mover: Mover | None = None  # with a prefix cache
        self._sampler = Sampler(
            cache.slots * model.ranks.is_driver, model.vocab_size, model.device, model.sampling
        )
        self._table = TokenTable(model.vocab_size, cache.slots, drafts, model.device)
        self.forward_pass = ForwardPass(model, cache, self._table, self._sampler)
        self._stream = torch.cuda.current_stream() if cache.memory.is_cuda else None
        # The host cache's hits and misses, as of a recent step.
        self.rows_selected = torch.zeros(2, dtype=torch.int64, pin_memory=cache.memory.is_cuda)

    @torch.inference_mode()
    def forward(
        self, plan: StepPlan, padding: Padding = NO_PADDING, mark_layers: bool = False
    ) -> Forward:
        """Launches the model. With `mark_layers`, a KV transfer can follow it layer by layer."""
        inputs = self._table.lay_out(plan, padding.decodes, padding.drafts)
        markers: list[tuple[int, Marker]] = []
        self._prepare_slots(plan)
        after_layers = (lambda n: markers.append((n, self.mark()))) if mark_layers else None
        output = self.forward_pass.launch(plan, inputs, padding.spare_rows, after_layers)
        # With drafts, a decoding slot's state is now that from before its step's tokens.
        saves = [(w.slot, w.save) for w in plan if w.save is not None and not w.save_offset]
        self.cache.copy_states([(slot, self.cache.slots + save) for slot, save in saves])
        return Forward(plan, inputs, output, markers)

    @torch.inference_mode()
    def sample(self, forward: Forward, draws: list[Draw]) -> StepOutput:
        """Launches what is left of the sampling, with a draw for each work that has one, and then
        the proposer."""
        plan, inputs, (logits, scores, speculation, samples, complete), _ = forward
        on_host, deferred = None, dict[int, Tensor]()
        if self.model.ranks.is_driver and draws:  # alone: two ranks could round a draw differently
            assert logits is not None
            draws = with_drafts(draws, plan, inputs.depth)
            if samples:
                self._sample_with_masks(samples, logits, draws, inputs)
            else:
                samples = self._sampler.sample(logits, draws, inputs.slots.tolist())
            if rows := [row for row, draw in enumerate(draws) if draw is DEFERRED]:
                kept = logits[upload([np.array(rows)], logits.device)[0]]
                deferred = dict(zip(inputs.slots[rows].tolist(), kept, strict=True))
            on_host = samples.to_host(draws)
        if complete:
            complete(samples)
        accepted = on_host and speculation and Accepted.of(speculation.target, inputs.verified)
        if self.cache.device_buffer:
            self.rows_selected.copy_(self.cache.device_buffer.totals, non_blocking=True)
        end = self.mark()
        if speculation:
            speculation.propose()
            if not inputs.only_decodes:  # the MTP layer's KV cache of a prompt is transferred too
                end = self.mark()
        return StepOutput(on_host, end, scores, accepted or None, deferred)

    def _sample_with_masks(
        self, samples: Samples, logits: Tensor, draws: list[Draw], inputs: Inputs
    ) -> None:
        """Replaces a graph's tokens for the draws whose masks came after its launch."""
        width = 1 + inputs.depth
        rows = [n * width for n, d in enumerate(inputs.decodes.draws) if d and d.mask is not None]
        if rows:
            places, slots = upload([np.array(rows), own := inputs.slots[rows]], logits.device)
            again = self._sampler.sample(logits[places], [draws[r] for r in rows], own.tolist())
            samples.table[: len(again.table), places] = again.table
            self._table.latest[slots] = again.ids

    @torch.inference_mode()
    def sample_deferred(self, works: Sequence[Work], logits: Sequence[Tensor]) -> StepOutput:
        """Samples from kept logits. The other ranks take no part, since the host reads these
        tokens before any step uses them."""
        draws, slots = [work.draw for work in works if work.draw], [work.slot for work in works]
        samples = self._sampler.sample(torch.stack(list(logits)), draws, slots)
        return StepOutput(samples.to_host(draws), self.mark())

    def launch(self, plan: StepPlan, padding: Padding = NO_PADDING) -> StepOutput:
        """Launches a whole step, with the plan's own draws."""
        return self.sample(self.forward(plan, padding), [work.draw for work in plan if work.draw])

    def run(self, plan: StepPlan) -> list[Token | None]:
        """A whole step, whose decodes have the most draft tokens."""
        return self.launch(plan, Padding(0, 0, self.drafts * plan[0].decoding)).read()

    def move(self, move: Move, done: Callable[[Outcome], None]) -> None:
        """Starts copies between the prefix cache's tiers, behind all that has been launched."""
        assert self.mover
        with torch.inference_mode():
            for slot, computed in move.commits:
                self.cache.commit(slot, computed)
        self.mover.start(move, self.mark().synchronize, done)

    def mark(self) -> Marker:
        """A marker after all that has been launched so far."""
        return self._stream.record_event() if self._stream else torch.cpu.Event()

    def _prepare_slots(self, plan: StepPlan) -> None:
        cache = self.cache
        restored = [(cache.slots + w.restore, w.slot) for w in plan if w.restore is not None]
        cache.copy_states(restored)
        for held in (cache.device_buffer, cache.uncommitted):
            if held:
                for work in filter(attrgetter("first_decoding"), plan):
                    held.forget(work.slot)
