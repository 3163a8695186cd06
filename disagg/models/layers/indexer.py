"""The indexer of sparse MLA, with optional pooling of its keys."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.common.errors import ModelError
from disagg.kv_cache.parts import CachePart
from disagg.models.fields import Fields
from disagg.models.layers.linear import Linear
from disagg.models.scope import Scope
from disagg.models.step import Step, join_phases
from disagg_kernels.indexer import (
    Pooling,
    Selection,
    hadamard,
    index_cache_write,
    index_select,
    rotates,
)
from disagg_kernels.rope import Rotation, rope
from disagg_kernels.rounding import Activations, plain


def own_indexers(config: Fields, sparse: list[bool]) -> list[bool]:
    """Which layers run their own indexer. For each layer, whether it runs an indexer rather than
    reusing the previous layer's. The last entry is for an MTP layer."""
    meanings = {"full": True, "shared": False, "F": True, "S": False}
    listed = config.per_layer("indexer_types", meanings)
    pattern = config.per_layer("index_topk_pattern", meanings)
    every = max(config.count("index_topk_freq", 1, least=0), 1)
    offset = config.count("index_skip_topk_offset", 2, least=0)
    own = listed or pattern or [max(i - offset + 1, 0) % every == 0 for i in range(len(sparse))]
    for layer in range(len(sparse)):
        if sparse[layer] and not own[layer] and not (layer and sparse[layer - 1]):
            raise ModelError(f"config.json: indexer_types: layer {layer} has no indexer to share")
    return [*own, True]


def selection_width(config: Fields, *, pooled: bool = False) -> int:
    """The most rows that a query reads: the top-k, and its unfinished pool."""
    return config.count("index_topk") + (config.count("index_kpool") - 1 if pooled else 0)


class Indexer:
    def __init__(self, scope: Scope, config: Fields, *, pairs: bool, pooled: bool = False) -> None:
        hidden, heads = config.count("hidden_size"), config.count("index_n_heads")
        dim = config.count("index_head_dim")
        self._top_k = config.count("index_topk")
        self._pool = config.count("index_kpool") if pooled else 1
        if self._top_k % self._pool:
            raise config.error("index_topk", f"must be a multiple of index_kpool, {self._pool}")
        self._layer, self._pairs = scope.layer, pairs
        self._query = scope.linear(config.count("q_lora_rank"), wq_b=heads * dim)
        self._key = Linear(scope.plain_matrix("wk", dim, hidden))
        self._key_norm = scope.tensor("k_norm.weight", dim), scope.tensor("k_norm.bias", dim)
        self._head_weights = Linear(scope.plain_matrix("weights_proj", heads, hidden))
        self._scales = scope.cache_format.scales
        traits = dict(head_dim=dim, pool=self._pool, scales=self._scales)
        self._select = scope.bind(
            index_select, heads=heads, kept=self._top_k // self._pool, **traits
        )
        rotate = rotates(dim, self._scales)
        self._write = partial(scope.bind(index_cache_write, **traits), rotate=rotate)
        self._hadamard = hadamard(dim, scope.dtype, scope.device) if rotate else None
        if rotated := config.count("qk_rope_head_dim", least=0):
            self._rotate_queries, self._rotate_keys = (
                scope.bind(rope, heads=count, head_dim=dim, rotated=rotated, pairs=pairs)
                for count in (heads, 1)
            )
        stored = scope.cache_format.e4m3 if self._scales else scope.dtype
        self.parts = [CachePart("index_keys", (dim,), stored, tokens_per_entry=self._pool)]
        if self._scales:
            self.parts.append(CachePart("index_scales", (), torch.float32, self._pool))
        if pooled:
            self._pool_gate = Linear(scope.tensor("index_kpool_compress_gate", dim, hidden))
            self._pool_bias = scope.tensor(
                "index_kpool_compress_ape", self._pool, dim, dtype=torch.float32
            )
        if self._pool > 1:
            # It is empty at a page's end, so a snapshot needs nothing of it.
            shape = 2, self._pool, dim
            self.parts.append(CachePart("index_pending", shape, scope.dtype, None, saved_from=1))

    def __call__(self, x: Tensor, query_latent: Activations, step: Step) -> Selection:
        cache, *pending = (step.cache.of(part, self._layer) for part in self.parts)
        scales = pending.pop(0) if self._scales else None
        keys = F.layer_norm(self._key(x), cache.shape[2:], *self._key_norm, eps=1e-6)
        decode, prefill = step.batch.decode, step.batch.prefill
        rotation = step.rotation and step.rotation._replace(pairs=self._pairs)
        if rotation:
            self._rotate_keys(keys[:, None], rotation)
        for sequences in filter(None, (decode, prefill)):
            t = sequences.tokens
            pooling = Pooling(self._pool_gate(x[t]), self._pool_bias, *pending) if pending else None
            write = partial(self._write, keys[t], pooling, cache, sequences, scales, self._scales)
            if pooling and sequences is decode:
                step.advance(write)
            else:
                write()

        phases = list(filter(None, (decode, step.split.own if step.split else prefill)))
        if step.split:  # this rank selects for the decodes and for its own prefill tokens

            def own(rows: Tensor) -> Tensor:
                return torch.cat([rows[sequences.tokens] for sequences in phases])

            x, query_latent = own(x), own(plain(query_latent))
            rotation = rotation and Rotation(own(rotation.cos), own(rotation.sin), self._pairs)
        q = self._query(query_latent).view(len(x), -1, keys.shape[1])
        if rotation:
            self._rotate_queries(q, rotation)
        if self._hadamard is not None:
            q = q @ self._hadamard
        # The published scores also carry two positive constants, which change no ranking.
        weights, counts = self._head_weights.to_float32(x), [len(s.owners) for s in phases]
        selections = [
            self._select(own_q, own_weights, cache, sequences, self._top_k, self._pool, scales)
            for sequences, own_q, own_weights in zip(
                phases, q.split(counts), weights.split(counts), strict=True
            )
        ]
        return Selection(*map(join_phases, zip(*selections, strict=True)))
