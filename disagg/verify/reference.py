"""Runs transformers' own model classes one layer at a time, so that only one is ever in memory.

The model stays on the meta device. To run a layer, its forward pass is started as usual, and so
makes its own masks and angles; the earlier layers return at once with the output that was kept.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from disagg.verify.reference_config import empty_decoder
from disagg.verify.reference_weights import Files, Stored, fill
from disagg.verify.rounding import RoundedInputs, Rounding, round_cache

# The parts of a layer whose outputs are compared, in the order in which they run.
PARTS = "norm before attention", "attention", "norm before the MLP", "MLP", "residual"


class Trace(NamedTuple):
    """One layer's work on every token of every sequence, [tokens, ...]."""

    layer: int
    input: Tensor
    # Of each of PARTS: as the reference that rounds alike gave it, and in fp32 from the same input.
    alike: list[Tensor]
    exact: list[Tensor]


class _Finished(Exception):
    """Ends a forward pass with the output of the layer that was wanted."""


class _Model:
    """The decoder in one precision."""

    def __init__(
        self, files: Files, device: torch.device, dtype: torch.dtype, rounding: Rounding
    ) -> None:
        self.dtype, self._rounding = dtype, rounding
        self._decoder = decoder = empty_decoder(files.document, dtype)
        self._in_fp32 = list(decoder._keep_in_fp32_modules_strict or ())
        self.layer_count = decoder.config.num_hidden_layers
        if rotary := getattr(decoder, "rotary_emb", None):
            decoder.rotary_emb = type(rotary)(config=decoder.config).to(device)
        fill(decoder.norm, files.module("norm", device), rounding.convert, [])

    def load(self, number: int, stored: Mapping[str, Stored]) -> nn.Module:
        layer = copy.deepcopy(self._decoder.layers[number])
        fill(layer, stored, self._rounding.convert, self._in_fp32)
        if self._rounding.cache:
            round_cache(layer, stored)
        return layer

    def run(
        self,
        number: int,
        layer: nn.Module,
        embedded: Tensor,
        previous: Any,
        forced: Sequence[Tensor] = (),
    ) -> tuple[Any, list[Tensor]]:
        """The layer's output, and its input followed by each part's output, [tokens, ...]. With
        `forced`, what follows a part is given that tensor instead of the part's own output."""
        seen: list[Tensor] = []

        def watch(_module: nn.Module, _inputs: Any, output: Any) -> Any:
            seen.append(_hidden(output)[0])
            return _with_hidden(output, forced[len(seen) - 2][None].float()) if forced else None

        def finish(hidden: Tensor, *args: Any, **kwargs: Any) -> None:
            seen.append(hidden[0])
            with RoundedInputs() if self._rounding.inputs else contextlib.nullcontext():
                raise _Finished(layer(hidden, *args, **kwargs))

        attention = "self_attn" if hasattr(layer, "self_attn") else "linear_attn"
        parts = "input_layernorm", attention, "post_attention_layernorm", "mlp"
        with contextlib.ExitStack() as hooks:
            for part in map(layer.get_submodule, parts):
                hooks.enter_context(part.register_forward_hook(watch))
            try:
                self._forward(embedded, previous, {number: finish})
            except _Finished as finished:
                return finished.args[0], [*seen, _hidden(finished.args[0])[0]]
        raise AssertionError(f"layer {number} did not run")

    def logprobs(self, embedded: Tensor, last: Any, head: Tensor, rows: int) -> Tensor:
        hidden = self._forward(embedded, last, {}).last_hidden_state[0, -rows:]
        return F.linear(hidden, head.to(self.dtype)).float().log_softmax(-1)

    def _forward(
        self, embedded: Tensor, previous: Any, real: Mapping[int, Callable[..., None]]
    ) -> Any:
        try:
            for number, layer in enumerate(self._decoder.layers):
                layer.forward = real.get(number, lambda *_, **__: previous)
            return self._decoder(inputs_embeds=embedded.to(self.dtype), use_cache=False)
        finally:
            for layer in self._decoder.layers:
                del layer.forward


class Reference:
    """Takes sequences through the exact model, in fp32, and through one that rounds as a worker
    does. Where a worker rounds nothing, those are one."""

    def __init__(
        self,
        files: Files,
        sequences: Sequence[Sequence[int]],
        device: torch.device,
        dtype: torch.dtype,
        rounding: Rounding,
    ) -> None:
        self._files, self._device = files, device
        self._models = [_Model(files, device, torch.float32, Rounding())]
        if dtype != torch.float32 or any(rounding):
            self._models.append(_Model(files, device, dtype, rounding))
        embedding = files.embedding()
        self._embedded = [embedding[torch.tensor([tokens])].to(device) for tokens in sequences]
        # For each model and sequence, the latest layer's output, in whatever form that has.
        self._outputs: list[list[Any]] = [[None] * len(sequences) for _ in self._models]
        self._forced: list[Any] = [None] * len(sequences)

    def layers(self, traced: bool = True) -> Iterator[Trace | None]:
        """Runs each layer in turn. A trace costs one more pass."""
        for number in range(self._models[0].layer_count):
            yield self._run_layer(number, traced)

    @torch.inference_mode()
    def logprobs(self, ids: Sequence[np.ndarray]) -> list[np.ndarray]:
        """After `layers`: the log-probabilities of each sequence's `ids` [n, k] after its last n
        tokens, joined. First the exact model's, then any other's."""
        head, results = self._files.head(self._device), []
        for model, outputs in zip(self._models, self._outputs, strict=True):
            rows = []
            for embedded, last, wanted in zip(self._embedded, outputs, ids, strict=True):
                every = model.logprobs(embedded, last, head, len(wanted)).cpu().numpy()
                rows.append(np.take_along_axis(every, wanted, 1))
            results.append(np.concatenate(rows))
        return results

    @torch.inference_mode()
    def _run_layer(self, number: int, traced: bool) -> Trace | None:
        stored = self._files.module(f"layers.{number}", self._device)
        runs = [partial(m.run, number, m.load(number, stored)) for m in self._models]
        alike, exact = [], []
        for n, embedded in enumerate(self._embedded):
            before = self._outputs[-1][n]
            for run, outputs in zip(runs, self._outputs, strict=True):
                outputs[n], seen = run(embedded, outputs[n])
            alike.append(seen)
            if traced and len(runs) > 1:
                # Its own selection of tokens goes on to a layer that shares it, as a worker's does.
                given = _with_hidden(self._forced[n], _hidden(before).float()) if number else None
                start = embedded.to(self._models[-1].dtype)
                self._forced[n], seen = runs[0](start, given, seen[1:])
            exact.append(seen[1:])
        if not traced:
            return None
        first, *parts = (torch.cat(column) for column in zip(*alike, strict=True))
        return Trace(number, first, parts, [torch.cat(x) for x in zip(*exact, strict=True)])


def _hidden(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _with_hidden(output: Any, hidden: Tensor) -> Any:
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden
