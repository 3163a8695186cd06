"""Gated DeltaNet, Qwen's linear attention, on KDA's kernels.

It is KDA with one decay for a whole head, and with keys that neighbouring heads share. The weights
stay as they are stored. One gather of the projection's columns repeats each key head and each
decay, and gives the inputs that a KDA layer would have.
"""

import torch
from torch import Tensor

from disagg.distributed.tensor_parallel import Share
from disagg.models.fields import Fields
from disagg.models.layers.delta_rule import DeltaRule
from disagg.models.scope import Scope
from disagg.models.step import Step
from disagg_kernels.kda import Decay
from disagg_kernels.rounding import Activations

_ALIGNMENT = 8  # of 16-bit columns; the kernels need every token to start on 16 bytes
_Rows = list[tuple[str, int | Share]]


class GatedDeltaNet:
    """`interleaved` is Qwen3-Next's order of rows, by key head. Qwen3.5's is by kind."""

    def __init__(self, scope: Scope, config: Fields, *, interleaved: bool) -> None:
        hidden, dim = config.count("hidden_size"), config.count("linear_key_head_dim")
        config.only("linear_value_head_dim", dim)
        heads = scope.ranks.share(config.count("linear_num_value_heads"), "linear value heads")
        keys = scope.ranks.share_or_copy(config.count("linear_num_key_heads"), "linear key heads")
        if heads.whole % keys.whole:
            raise config.error("linear_num_key_heads", f"must divide the {heads.whole} value heads")
        rows, columns = (_by_key_head if interleaved else _by_kind)(heads, keys, dim)
        self._input = scope.joined(hidden, rows)
        width, padding = heads.count * dim, -heads.count % _ALIGNMENT
        self._columns = torch.cat([*columns, torch.zeros(padding).long()]).to(scope.device)
        self._splits = [3 * width, width, width, heads.count, padding]

        taps = config.count("linear_conv_kernel_dim", least=2)
        runs = _qkv_rows(heads, keys, dim)
        conv = torch.cat(
            [scope.tensor("conv1d.weight", r, taps, dtype=torch.float32) for r in runs]
        )
        conv = conv[torch.cat(_by_kind(heads, keys, dim)[1][:3]).to(scope.device)]
        a_log, bias = (scope.tensor(x, heads, dtype=torch.float32) for x in ("A_log", "dt_bias"))
        decay = Decay(a_log, bias[:, None].repeat(1, dim), None)
        norm, eps = scope.tensor("norm.weight", dim), config.number("rms_norm_eps")
        output = scope.linear(heads * dim, out_proj=hidden)
        self._rule = DeltaRule(scope, heads, conv, decay, norm, eps, output, silu=True)
        self.parts, self.rounding = self._rule.parts, self._input.rounding

    def __call__(self, x: Activations, step: Step) -> Tensor:
        gathered = self._input(x).index_select(1, self._columns)
        qkv, decay, gate, beta, _ = gathered.split(self._splits, 1)
        return self._rule(qkv, decay, gate, beta, step)


def _by_kind(heads: Share, keys: Share, dim: int) -> tuple[_Rows, list[Tensor]]:
    """The rows that a rank projects, and the columns of its q, k, v, decay, gate and beta there.
    A share of the two small projections would leave the output's rows unaligned."""
    rows: _Rows = [("in_proj_qkv", run) for run in _qkv_rows(heads, keys, dim)]
    rows += [("in_proj_z", heads * dim), ("in_proj_b", heads.whole), ("in_proj_a", heads.whole)]
    head = torch.arange(heads.count)
    key = (heads.start + head) // (heads.whole // keys.whole) - keys.start
    value = 2 * keys.count + head
    beta = 2 * (keys.count + heads.count) * dim + heads.start + head
    q, k, v, gate = (_channels(n, dim) for n in (key, keys.count + key, value, value + heads.count))
    return rows, [q, k, v, (beta + heads.whole).repeat_interleave(dim), gate, beta]


def _by_key_head(heads: Share, keys: Share, dim: int) -> tuple[_Rows, list[Tensor]]:
    """As `_by_kind`. A key head has q, k, its group's values and their gates; then, in the second
    matrix, their betas and their decays."""
    group = heads.whole // keys.whole
    span = 2 + 2 * group
    rows: _Rows = [("in_proj_qkvz", keys * (span * dim)), ("in_proj_ba", 2 * heads.whole)]
    head = torch.arange(heads.start, heads.start + heads.count)
    key, member = head // group, head % group
    first = (key - keys.start) * span
    beta = keys.count * span * dim + 2 * group * key + member
    q, k, v, gate = (_channels(first + n, dim) for n in (0, 1, 2 + member, 2 + group + member))
    return rows, [q, k, v, (beta + group).repeat_interleave(dim), gate, beta]


def _qkv_rows(heads: Share, keys: Share, dim: int) -> list[Share]:
    """A rank's three runs of a tensor that has all queries, then all keys, then all values."""
    whole = 2 * keys.whole + heads.whole
    runs = (0, keys), (keys.whole, keys), (2 * keys.whole, heads)
    return [Share(whole, first + own.start, own.count) * dim for first, own in runs]


def _channels(heads: Tensor, dim: int) -> Tensor:
    return (heads[:, None] * dim + torch.arange(dim)).flatten()
