"""The indexer of sparse MLA, with optional pooling of its keys."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.common.errors import ModelError
from disagg.kv_cache.parts import CachePart
from disagg.models.fields import Fields
from disagg.models.scope import Scope
from disagg.models.step import Step, join_phases
from disagg_kernels.batch import Sequences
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
        self._key = scope.dense(scope.plain_matrix("wk", dim, hidden))
        self._key_norm = scope.tensor("k_norm.weight", dim), scope.tensor("k_norm.bias", dim)
        self._head_weights = scope.dense(scope.plain_matrix("weights_proj", heads, hidden))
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
            self._pool_gate = scope.dense(scope.tensor("index_kpool_compress_gate", dim, hidden))
            self._pool_bias = scope.tensor(
                "index_kpool_compress_ape", self._pool, dim, dtype=torch.float32
            )
        if self._pool > 1:
            # It is empty at a page's end, so a snapshot needs nothing of it.
            shape = 2, self._pool, dim
            self.parts.append(CachePart("index_pending", shape, scope.dtype, None, saved_from=1))

    def keys(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Each token's key, and its logits within its pool, which are empty without pooling."""
        keys = F.layer_norm(self._key(x), self._key_norm[0].shape, *self._key_norm, eps=1e-6)
        if step.rotation:
            self._rotate_keys(keys[:, None], step.rotation._replace(pairs=self._pairs))
        return keys, self._pool_gate(x) if self._pool > 1 else keys[:, :0]

    def queries(self, x: Tensor, query_latent: Activations, step: Step) -> tuple[Tensor, Tensor]:
        """The queries and head weights of the tokens that this rank selects for."""
        rotation = step.rotation and step.rotation._replace(pairs=self._pairs)
        if step.split:

            def own(rows: Tensor) -> Tensor:
                return torch.cat([rows[sequences.tokens] for sequences in _selecting(step)])

            x, query_latent = own(x), own(plain(query_latent))
            rotation = rotation and Rotation(own(rotation.cos), own(rotation.sin), self._pairs)
        q = self._query(query_latent).view(len(x), -1, len(self._key_norm[0]))
        if rotation:
            self._rotate_queries(q, rotation)
        if self._hadamard is not None:
            q = q @ self._hadamard
        # The published scores also carry two positive constants, which change no ranking.
        return q, self._head_weights.to_float32(x)

    def write_cache(self, step: Step, keys: Tensor, logits: Tensor) -> None:
        cache, *pending = (step.cache.of(part, self._layer) for part in self.parts)
        scales = pending.pop(0) if self._scales else None
        if pending and step.between_graphs and step.commits is not None:
            keys, logits = keys.clone(), logits.clone()  # the commit reads them after later graphs
        for sequences in filter(None, (step.batch.decode, step.batch.prefill)):
            own = sequences.of
            pooling = Pooling(own(logits), self._pool_bias, *pending) if pending else None
            write = partial(self._write, own(keys), pooling, cache, sequences, scales, self._scales)
            if pooling and sequences is step.batch.decode:
                step.advance(write)
            else:
                write()

    def select(self, step: Step, q: Tensor, weights: Tensor) -> Selection:
        """The step's own keys must have been written."""
        cache = step.cache.of(self.parts[0], self._layer)
        scales = step.cache.of(self.parts[1], self._layer) if self._scales else None
        phases, rest = _selecting(step), (self._top_k, self._pool, scales)
        if len(phases) == 1:  # without a split, as the host bounds a short step
            return self._select(q, weights, cache, phases[0], *rest)
        counts = [len(sequences.owners) for sequences in phases]
        selections = [
            self._select(own_q, own_weights, cache, sequences, *rest)
            for sequences, own_q, own_weights in zip(
                phases, q.split(counts), weights.split(counts), strict=True
            )
        ]
        return Selection(*map(join_phases, zip(*selections, strict=True)))


def _selecting(step: Step) -> list[Sequences]:
    """The decodes, and the prefill or this rank's part of it."""
    return list(
        filter(None, (step.batch.decode, step.split.own if step.split else step.batch.prefill))
    )
