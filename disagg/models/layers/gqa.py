"""Grouped-query attention."""

import math

from torch import Tensor

from disagg.common.errors import ModelError
from disagg.kv_cache.parts import CachePart
from disagg.models.fields import Fields
from disagg.models.layers.norm import RmsNorm
from disagg.models.scope import Scope
from disagg.models.step import Step
from disagg_kernels.attention import GqaCache, gqa_decode, gqa_prefill
from disagg_kernels.packing import SHRINK
from disagg_kernels.rope import gqa_cache_write
from disagg_kernels.rounding import Activations, by_head, join_heads, plain


def head_width(config: Fields) -> int:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    return config.count("head_dim", hidden // heads)


def _cache_scale(scope: Scope, kind: str) -> float:
    """What the checkpoint divides its keys (k) or values (v) by before rounding them to 8 bits."""
    own = f"{kind}_scale"
    spellings = own, f"attn.{own}", f"{kind}_proj.{own}", f"{kind}_proj.output_scale", "kv_scale"
    name = next(filter(scope.has, spellings), None)
    scale = float(scope.view(name, 1)) if name else 1.0
    if not 0 < scale < math.inf:
        raise ModelError(f"tensor {scope.prefix}{name} is {scale}, which cannot be a scale")
    return scale * SHRINK[scope.cache_format.e4m3] if scope.cache_format.in_8_bits else 1.0


class Gqa:
    """A GQA layer. If it is `gated`, q_proj gives each head a query and then a gate for its output.
    RoPE turns a head's first `rotated` channels, or all."""

    def __init__(
        self,
        scope: Scope,
        config: Fields,
        *,
        head_norms: bool,
        gated: bool = False,
        rotated: int | None = None,
    ) -> None:
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        kv_heads, dim = config.count("num_key_value_heads", heads), head_width(config)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"must divide the {heads} query heads")
        queries = scope.ranks.share(heads, "attention heads")
        keys = scope.ranks.share_or_copy(kv_heads, "key-value heads")
        stored = scope.cache_format.e4m3 if scope.cache_format.in_8_bits else scope.dtype
        bias = config.flag("attention_bias", False)
        self._layer = scope.layer
        traits = dict(heads=queries.count, kv_heads=keys.count, key_dim=dim, stored=stored)
        self._write = scope.bind(gqa_cache_write, rotated=rotated, **traits)
        self._decode = scope.bind(gqa_decode, **traits)
        self._dim, self._gated = dim, gated
        self._heads = [queries.count * (1 + gated), keys.count, keys.count]
        outputs = dict(q_proj=queries * (dim * (1 + gated)), k_proj=keys * dim, v_proj=keys * dim)
        self._qkv = scope.linear(hidden, bias=bias, **outputs)
        self._output = scope.linear(queries * dim, bias=bias, o_proj=hidden)
        self.rounding = self._qkv.rounding
        self._rounding = rounding = None if gated else by_head(self._output.rounding)
        self._prefill = scope.bind(gqa_prefill, value_dim=dim, rounding=rounding, **traits)
        self._norms = [
            RmsNorm(scope.at(name), dim, config.number("rms_norm_eps"), share.count)
            for name, share in ((("q_norm", queries), ("k_norm", keys)) if head_norms else ())
        ]
        self._cache_scales = _cache_scale(scope, "k"), _cache_scale(scope, "v")
        self.parts = [
            CachePart(name, (kv_heads, dim), stored, tokens_per_entry=1, split_axis=0)
            for name in ("keys", "values")
        ]

    def __call__(self, x: Activations, step: Step) -> Tensor:
        q, k, v, gate = self.write_cache(x, step)
        out = step.attend(self._attend, q.shape[1] * self._dim, q, k, v)
        return self._output(out if gate is None else plain(out) * gate.sigmoid().flatten(1))

    def write_cache(
        self, x: Activations, step: Step
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Returns the queries, keys, values and any gate."""
        q, k, v = self._qkv(x).view(len(x), -1, self._dim).split(self._heads, 1)
        q, gate = (q[:, 0::2].contiguous(), q[:, 1::2]) if self._gated else (q, None)
        if self._norms:
            q, k = self._norms[0](q), self._norms[1](k)
        assert step.rotation
        q = self._write(q, k, v, step.rotation, self._cache(step), step.batch.cache_rows)
        return q, k, v, gate

    def _attend(self, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Activations:
        batch, cache, scale = step.batch, self._cache(step), self._dim**-0.5
        outputs: list[Activations] = []
        if batch.decode:
            outputs.append(self._decode(q[batch.decode.tokens], cache, batch.decode, scale))
        if batch.prefill:
            own = batch.prefill.of
            chunks = own(q), own(k), own(v), cache, batch.prefill
            outputs.append(self._prefill(*chunks, scale, step.rounding(self._rounding)))
        return join_heads(outputs)

    def _cache(self, step: Step) -> GqaCache:
        keys, values = (step.cache.of(part, self._layer) for part in self.parts)
        return GqaCache(keys, values, *self._cache_scales)
