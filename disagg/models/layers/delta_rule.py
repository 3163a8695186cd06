"""What KDA and Gated DeltaNet share: a convolution, the gated delta rule and a gated norm."""

import torch
from torch import Tensor

from disagg.distributed.tensor_parallel import Share
from disagg.kv_cache.parts import CachePart
from disagg.kv_cache.uncommitted import HISTORY, STATE
from disagg.models.layers.linear import Projection
from disagg.models.scope import Scope
from disagg.models.step import Step
from disagg_kernels.conv import conv
from disagg_kernels.kda import Decay, kda_decode, kda_prefill
from disagg_kernels.norm import gated_norm
from disagg_kernels.rounding import Activations, Rounded, join_heads

# Whether a layer is linear attention, by its name in a config's `layer_types`.
IS_LINEAR = {"linear_attention": True, "full_attention": False}


class DeltaRule:
    """A linear attention layer after its input projections. `conv_weight` is [q, k and v's
    channels, taps]. The output gate is a sigmoid, unless it is `silu`."""

    def __init__(
        self,
        scope: Scope,
        heads: Share,
        conv_weight: Tensor,
        decay: Decay,
        norm_weight: Tensor,
        eps: float,
        output: Projection,
        *,
        silu: bool = False,
    ) -> None:
        (channels, taps), dim, bound = conv_weight.shape, len(norm_weight), decay.lower_bound
        self._layer, self._conv, self._decay = scope.layer, conv_weight.T.contiguous(), decay
        self._norm, self._eps, self._output, self._silu = norm_weight, eps, output, silu
        traits = dict(heads=heads.count, head_dim=dim)
        self._convolve = scope.bind(conv, channels=channels, taps=taps)
        self._prefill = scope.bind(kda_prefill, lower_bound=bound, **traits)
        self._decode = scope.bind(
            kda_decode, lower_bound=bound, taps=taps, silu=silu, defers=scope.drafts, **traits
        )
        self._gated_norm = scope.bind(gated_norm, rounding=output.rounding, silu=silu, **traits)
        state, history = (heads.whole, dim, dim), (taps - 1, 3, heads.whole, dim)
        self.parts = [
            CachePart(STATE, state, torch.float32, None, split_axis=0, saved_from=1),
            CachePart(HISTORY, history, scope.dtype, None, split_axis=2, saved_from=taps - 1),
        ]

    def __call__(
        self, qkv: Tensor, raw_decay: Tensor, gate: Tensor, beta: Tensor, step: Step
    ) -> Tensor:
        """qkv is [T, 3 * H * d], raw_decay and the output's gate [T, H * d], and beta [T, H]."""
        return self._output(step.attend(self._attend, gate.shape[1], qkv, raw_decay, gate, beta))

    def _attend(
        self, step: Step, qkv: Tensor, raw_decay: Tensor, gate: Tensor, beta: Tensor
    ) -> Activations:
        head_shape = self._decay.bias.shape
        states, history = (step.cache.of(part, self._layer) for part in self.parts)
        history = history.flatten(2)
        raw_decay, gate = raw_decay.unflatten(1, head_shape), gate.unflatten(1, head_shape)
        flat = step.graph_input  # written in place, which saves a copy
        flat = qkv.new_empty(qkv.shape[0], head_shape.numel()) if flat is None else flat
        out = flat.view(raw_decay.shape)
        if decode := step.batch.decode:
            t, uncommitted = decode.tokens, step.cache.uncommitted
            self._decode(
                qkv[t],
                raw_decay[t],
                beta[t],
                self._decay,
                decode,
                self._silu,
                conv_weight=self._conv,
                conv_history=history,
                state_cache=states,
                output_gate=gate[t],
                norm_weight=self._norm,
                norm_eps=self._eps,
                out=out[t],
                uncommitted=uncommitted.layers[self._layer] if uncommitted else None,
            )
        if prefill := step.batch.prefill:
            chunks, gate = prefill.of(out), prefill.of(gate)
            if snapshots := step.snapshots:
                tokens, rows = snapshots.last_inputs(len(self._conv) - 1)
                history.flatten(0, 1).index_copy_(0, rows, qkv.index_select(0, tokens))
            mixed = self._convolve(prefill.of(qkv), self._conv, history, prefill)
            q, k, v = mixed.view(-1, 3, *head_shape).unbind(1)
            self._prefill(
                q,
                k,
                v,
                prefill.of(raw_decay),
                prefill.of(beta),
                self._decay,
                cu_seqlens=prefill.starts,
                lengths=prefill.lengths,
                state_cache=states,
                state_indices=prefill.slots,
                has_initial_state=prefill.has_state,
                out=chunks,
                checkpoints=snapshots.checkpoints if snapshots else None,
            )
            rounding = step.rounding(self._output.rounding)
            normed = self._gated_norm(chunks, gate, self._norm, self._eps, rounding, self._silu)
            if isinstance(normed, Rounded):
                return join_heads([out[: prefill.tokens.start], normed] if decode else [normed])
        return flat
