"""Kimi delta attention: a convolution, a gated recurrence and a gated norm."""

from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch import Tensor

from disagg.distributed.tensor_parallel import Share
from disagg.kv_cache.parts import CachePart
from disagg.models.fields import Fields
from disagg.models.layers.linear import Linear
from disagg.models.scope import Scope
from disagg.models.step import Step
from disagg_kernels.conv import conv
from disagg_kernels.kda import Decay, kda_decode, kda_prefill
from disagg_kernels.norm import gated_norm
from disagg_kernels.rounding import Activations, Rounded, join_heads


class Kda:
    """A KDA layer. Its output gate has rank `dim`, like the decay's, unless it is a `full_gate`."""

    def __init__(
        self, scope: Scope, config: Fields, *, lower_bound: float | None, full_gate: bool = False
    ) -> None:
        kda, hidden = config.section("linear_attn_config"), config.count("hidden_size")
        heads = scope.ranks.share(
            kda.count("num_heads", config.get("linear_num_heads")), "KDA heads"
        )
        dim = kda.count("head_dim", config.get("linear_head_dim"))
        taps = kda.count("short_conv_kernel_size", config.get("linear_conv_kernel_dim", 4), least=2)
        width = heads * dim
        self._layer = scope.layer
        traits = dict(heads=heads.count, head_dim=dim)
        self._prefill = scope.bind(kda_prefill, lower_bound=lower_bound, **traits)
        self._decode = scope.bind(kda_decode, lower_bound=lower_bound, taps=taps, **traits)
        self._convolve = scope.bind(conv, channels=3 * width.count, taps=taps)
        self._splits = [3 * width.count, dim, width.count if full_gate else dim, heads.whole]
        self._heads = heads.slice
        gate: dict[str, int | Share] = {"g_proj": width} if full_gate else {"g_a_proj": dim}
        self._input = scope.linear(
            hidden,
            bias=False,
            q_proj=width,
            k_proj=width,
            v_proj=width,
            f_a_proj=dim,
            **gate,
            b_proj=heads.whole,  # a share of it would leave the output's rows unaligned
        )
        self._decay_gate = Linear(scope.plain_matrix("f_b_proj", width, dim))
        self._output_gate = (
            None if full_gate else Linear(scope.plain_matrix("g_b_proj", width, dim))
        )
        convs = [
            scope.tensor(f"{x}_conv1d.weight", width, taps, dtype=torch.float32) for x in "qkv"
        ]
        self._conv = torch.cat(convs).T.contiguous()
        self._decay = Decay(
            _a_log(scope, heads, may_be_padded=full_gate),
            scope.tensor("dt_bias", width, dtype=torch.float32).view(-1, dim),
            lower_bound,
        )
        self._norm, self._eps = scope.tensor("o_norm.weight", dim), config.number("rms_norm_eps")
        self._output = scope.linear(width, o_proj=hidden)
        self._gated_norm = scope.bind(gated_norm, rounding=self._output.rounding, **traits)
        self.rounding = self._input.rounding
        state, history = (heads.whole, dim, dim), (taps - 1, 3, heads.whole, dim)
        self.parts = [
            CachePart("kda_state", state, torch.float32, None, split_axis=0, saved_from=1),
            CachePart(
                "conv_history", history, scope.dtype, None, split_axis=2, saved_from=taps - 1
            ),
        ]

    def __call__(self, x: Activations, step: Step) -> Tensor:
        head_shape = self._decay.bias.shape
        states, history = (step.cache.of(part, self._layer) for part in self.parts)
        history = history.flatten(2)
        qkv, decay_input, gate, beta = self._input(x).split(self._splits, 1)
        beta = beta[:, self._heads]
        raw_decay = self._decay_gate(decay_input).unflatten(1, head_shape)
        gate = (self._output_gate(gate) if self._output_gate else gate).unflatten(1, head_shape)
        out = torch.empty_like(raw_decay)
        if decode := step.batch.decode:
            t = decode.tokens
            update = partial(
                self._decode,
                qkv[t],
                raw_decay[t],
                beta[t],
                self._decay,
                decode,
                conv_weight=self._conv,
                conv_history=history,
                state_cache=states,
                output_gate=gate[t],
                norm_weight=self._norm,
                norm_eps=self._eps,
                out=out[t],
            )
            step.advance(update)
        if prefill := step.batch.prefill:
            t, snapshots = prefill.tokens, step.snapshots
            if snapshots:
                tokens, rows = snapshots.last_inputs(len(self._conv) - 1)
                history.flatten(0, 1)[rows] = qkv[tokens]
            mixed = self._convolve(qkv[t], self._conv, history, prefill)
            q, k, v = mixed.view(-1, 3, *head_shape).unbind(1)
            self._prefill(
                q,
                k,
                v,
                raw_decay[t],
                beta[t],
                self._decay,
                cu_seqlens=prefill.starts,
                lengths=prefill.lengths,
                state_cache=states,
                state_indices=prefill.slots,
                has_initial_state=prefill.has_state,
                out=out[t],
                checkpoint_state=states if snapshots else None,
                checkpoint_offsets=snapshots.offsets if snapshots else None,
                checkpoint_state_indices=snapshots.states if snapshots else None,
            )
            normed = self._gated_norm(out[t], gate[t], self._norm, self._eps, self._output.rounding)
            if isinstance(normed, Rounded):
                return self._output(join_heads([out[: t.start], normed] if decode else [normed]))
        return self._output(out.flatten(1))


def _a_log(scope: Scope, heads: Share, *, may_be_padded: bool) -> Tensor:
    """Kimi-K3 stores 128 values for its 96 heads; the first are the real ones."""
    if may_be_padded and scope.has("A_log"):
        heads = replace(heads, whole=max(heads.whole, prod(scope.shape_of("A_log"))))
    return scope.tensor("A_log", heads, dtype=torch.float32)
