"""Compares each layer with the reference's, part by part, to name the first that is off.

A layer is loaded alone, and runs on a worker's kernels and KV cache: prompts in chunks, and replies
a token at a time. Every part gets the reference's input, so no error reaches it from an earlier
one, and a router's choices are the reference's.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from disagg.common.settings import EngineConfig
from disagg.engine.startup.builder import CHUNK_SIZES, model_settings
from disagg.kv_cache.pools import CachePools
from disagg.models.layers.residual import Residual, SublayerInput
from disagg.models.loader import build_model
from disagg.models.quantization.stored import read_quantized
from disagg.models.scope import Scope
from disagg.verify.check import Check
from disagg.verify.reference import PARTS, Trace
from disagg.verify.reference_weights import Files
from disagg.verify.runs import Run
from disagg_kernels.backends import Kernels
from disagg_kernels.batch import Batch, Span
from disagg_kernels.rounding import plain

log = logging.getLogger(__name__)

# A part's error may be this many times that of the reference that rounds alike. The two round at
# different places: a kernel may hold in 16 bits what transformers holds in fp32, and the reverse.
FACTOR = 3.0
LEAST_LIMIT = 5e-4  # for fp32, whose sums differ in their order
# Even in fp32, a near tie sends a rare token to another expert. So the worst count for less.
KEPT = 0.98


class Layers:
    def __init__(
        self,
        files: Files,
        config: EngineConfig,
        runs: Sequence[Run],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        root = Scope(
            files.checkpoint, Kernels(device, config.kernels, config.kernel), device, dtype
        )
        settings = model_settings(config)
        settings.update(drafts=False, on_host=False, layerwise=True)
        read = partial(read_quantized, files.checkpoint)
        self._model = model = build_model(files.document, root, read, **settings)[0]
        layout = model.cache_layout(config.page_size)
        pages = sum(layout.pages_for(len(run.sequence)) for run in runs)
        cache = CachePools(layout, pages, len(runs), device)
        cache.memory.fill_(0xFF)  # NaN, so that a read of what was never written shows
        self._steps = [
            (model.begin(Batch.build(spans, config.page_size, device), cache), rows.to(device))
            for spans, rows in _plan(
                runs, config.chunk_size or CHUNK_SIZES[device.type], config.page_size
            )
        ]
        decoded = [n >= len(run.prompt) for run in runs for n in range(len(run.sequence))]
        self._decoded = torch.tensor(decoded, device=device)
        self._checks: list[Check] = []

    @torch.inference_mode()
    def compare(self, trace: Trace) -> None:
        """Layers must come in order, since one may reuse the last one's selection."""
        checks = [
            Check(f"layer {trace.layer}, {part}, {tokens}", error, max(limit, LEAST_LIMIT))
            for part, *outputs in zip(
                PARTS, self._run(trace), trace.alike, trace.exact, strict=True
            )
            for tokens, error, limit in self._errors(part, *outputs)
        ]
        self._checks += checks
        log.info("%s", _first_off_or_nearest(checks))

    def verdict(self) -> Check:
        check = _first_off_or_nearest(self._checks)
        lead = "layer by layer, nearest to its limit is" if check.passed else "first to be off is"
        return check._replace(name=f"{lead} {check.name}")

    def _run(self, trace: Trace) -> list[Tensor]:
        model = self._model
        block = model.load_block(trace.layer)
        model.kernels.take_bindings()  # which would keep its weights
        outputs = [torch.empty_like(part) for part in trace.alike]
        for step, rows in self._steps:
            residual = model.start_residual(trace.alike[0][rows])
            residual.carried(trace.layer)[0].copy_(trace.input[rows])
            forced = _Forced(residual, [part[rows] for part in trace.alike])
            block(forced, step)
            for output, seen in zip(outputs, forced.finish(trace.layer), strict=True):
                output[rows] = seen.to(output.dtype)
        return outputs

    def _errors(
        self, part: str, ours: Tensor, alike: Tensor, exact: Tensor
    ) -> Iterator[tuple[str, float, float]]:
        """Which tokens, our error on them, and its limit."""
        our, their = _relative(ours, exact), _relative(alike, exact)
        for name, tokens in (("prefill", ~self._decoded), ("decode", self._decoded)):
            if tokens.any():  # few tokens are a poor sample, so the limit also heeds them all
                limit = max(_mean(their[tokens]), _mean(their))
                yield name, _mean(our[tokens]), FACTOR * limit
        if part == "MLP":  # a fault in one expert reaches few tokens
            yield "worst tokens", float(our.quantile(KEPT)), FACTOR * float(their.quantile(KEPT))


class _Forced:
    """A residual that notes what a block reads and writes, and passes on `given` in its place."""

    def __init__(self, residual: Residual, given: list[Tensor]) -> None:
        self._residual, self._given, self._seen = residual, given, list[Tensor]()
        self.keep, self.result, self.carried = residual.keep, residual.result, residual.carried

    def read(self, sublayer: SublayerInput) -> Tensor:
        return self._swap(plain(self._residual.read(sublayer)))

    def write(self, output: Tensor) -> None:
        self._residual.write(self._swap(output))

    def finish(self, layer: int) -> list[Tensor]:
        return [*self._seen, self._residual.carried(layer + 1)[0]]

    def _swap(self, own: Tensor) -> Tensor:
        self._seen.append(own)
        return self._given[len(self._seen) - 1].to(own.dtype)


def _plan(runs: Sequence[Run], chunk: int, page_size: int) -> Iterator[tuple[list[Span], Tensor]]:
    """Each step's spans, and its tokens' places among those of all the runs."""
    decodes: dict[int, list[tuple[Span, int]]] = {}
    first_row = first_page = 0
    for slot, run in enumerate(runs):
        prompt, length = len(run.prompt), len(run.sequence)
        pages = range(first_page, first_page := first_page + -(-length // page_size))[::-1]
        for start in range(0, prompt, chunk):
            span = Span(start, min(chunk, prompt - start), pages, slot)
            yield [span], first_row + start + torch.arange(span.length)
        for position in range(prompt, length):
            span = Span(position, 1, pages, slot, decoding=True)
            decodes.setdefault(position - prompt, []).append((span, first_row + position))
        first_row += length
    for batch in decodes.values():
        yield [span for span, _ in batch], torch.tensor([row for _, row in batch])


def _relative(actual: Tensor, exact: Tensor) -> Tensor:
    """Each token's error, against its own size or a typical token's, whichever is larger."""
    sizes = exact.flatten(1).norm(dim=1)
    errors = (actual.float() - exact).flatten(1).norm(dim=1)
    return errors / sizes.clamp_min(sizes.median()).clamp_min(1e-30)


def _mean(errors: Tensor) -> float:
    """With the worst few cut down to the next. A NaN is never lost."""
    return float(errors.clamp_max(errors.quantile(KEPT, interpolation="lower")).mean())


def _first_off_or_nearest(checks: Sequence[Check]) -> Check:
    off = (check for check in checks if not check.passed)
    return next(off, None) or max(checks, key=lambda check: check.error / check.limit)
