"""Multi-head latent attention, dense or sparse. Only the latent and the shared key are cached."""

from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from disagg.kv_cache.parts import CachePart
from disagg.models.fields import Fields
from disagg.models.layers.host_cache import HostCacheReader
from disagg.models.layers.indexer import Indexer
from disagg.models.layers.linear import Projection
from disagg.models.layers.norm import RmsNorm
from disagg.models.layers.streams import concurrently
from disagg.models.scope import Scope
from disagg.models.step import Step, join_phases
from disagg_kernels.indexer import Selection
from disagg_kernels.mla import dense_mla_decode, dense_mla_prefill, expand_latents, sparse_mla
from disagg_kernels.packing import record_bytes
from disagg_kernels.rope import rope_cache_write
from disagg_kernels.rounding import Activations, by_head, join_heads, plain


class Mla:
    """An MLA layer. It is sparse if a query reads only so many `selected` rows; without an indexer,
    those of the previous layer. Its output may have a sigmoid `gate` for each channel or each head,
    before the projection named `output`. `pairs` is that of the model's rotation, if it has one."""

    def __init__(
        self,
        scope: Scope,
        config: Fields,
        *,
        selected: int = 0,
        indexer: Indexer | None = None,
        gain: float = 1.0,
        gate: Literal["channel", "head"] | None = None,
        output: str = "o_proj",
        pairs: bool | None = None,
    ) -> None:
        # transformers fixes the latent norms' eps at 1e-6; the publishers serve with the config's.
        hidden, latent_eps = config.count("hidden_size"), config.number("rms_norm_eps")
        heads = scope.ranks.share(config.count("num_attention_heads"), "attention heads")
        rank, value = config.count("kv_lora_rank"), config.count("v_head_dim")
        nope, shared = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim", least=0)
        config.only("num_key_value_heads", heads.whole)
        self._layer = scope.layer
        self._sparse, self._indexer, self._nope = bool(selected), indexer, nope
        self.reuses_selection = self._sparse and not indexer
        self._scale = (nope + shared) ** -0.5 * gain
        self._scales = scope.cache_format.scales
        traits = dict(heads=heads.count, rank=rank, shared=shared, scales=self._scales)
        self._write = scope.bind(rope_cache_write, key_dim=nope + shared, pairs=pairs, **traits)
        self._gate: Projection | None = None
        if gate == "head":
            self._gate = scope.dense(scope.plain_matrix("g_proj", heads, hidden))
        elif gate:
            self._gate = scope.linear(hidden, g_proj=heads * value)
        self._output = scope.joined(heads * value, [(output, hidden)])
        self._rounding = rounding = None if gate else by_head(self._output.rounding)
        self._expand_latents = scope.bind(
            expand_latents, heads=heads.count, rank=rank, value_dim=value, rounding=rounding
        )
        if selected:
            self._attend_selected = scope.bind(sparse_mla, **traits)
            if scope.ranks.size > 1:
                self._attend_all_heads = scope.bind(sparse_mla, **traits | {"heads": heads.whole})
        else:
            self._decode = scope.bind(dense_mla_decode, **traits)
            self._prefill = scope.bind(
                dense_mla_prefill,
                key_dim=nope + shared,
                value_dim=value,
                rounding=rounding,
                **traits,
            )

        queries, self._query = heads * (nope + shared), None
        if config.get("q_lora_rank") is None:
            self._input = scope.linear(hidden, q_proj=queries, kv_a_proj_with_mqa=rank + shared)
            self._splits = [queries.count, rank, shared]
        else:
            q_rank = config.count("q_lora_rank")
            self._input = scope.linear(hidden, q_a_proj=q_rank, kv_a_proj_with_mqa=rank + shared)
            self._splits = [q_rank, rank, shared]
            self._query = scope.linear(q_rank, q_b_proj=queries)
            self._query_norm = RmsNorm(
                scope.at("q_a_layernorm"), q_rank, latent_eps, rounding=self._query.rounding
            )
        self._latent_norm = RmsNorm(scope.at("kv_a_layernorm"), rank, latent_eps)
        expansion = scope.plain_matrix("kv_b_proj", heads * (nope + value), rank)
        self._expansion = expansion.view(heads.count, nope + value, rank)
        self._to_key, self._to_value = self._expansion.split([nope, value], 1)
        self._expand_few = scope.gemv(self._to_value)
        self.rounding = self._input.rounding
        width, stored = rank + shared, scope.dtype
        if self._scales:
            if rank % 4:
                raise config.error("kv_lora_rank", "must be a multiple of 4 for an fp8 cache")
            width, stored = record_bytes(rank, shared), torch.uint8
        on_host = selected * scope.on_host
        self._latents = CachePart("mla_latents", (width,), stored, 1, selected=on_host)
        self._host_cache = HostCacheReader(scope, self._latents, bool(indexer)) if on_host else None
        self.parts = [self._latents, *(indexer.parts if indexer else ())]

    def __call__(self, x: Activations, step: Step) -> Tensor:
        device, (heads, value, rank) = self._expansion.device, self._to_value.shape
        indexer = None if step.selection_is_shared else self._indexer
        indexed = []
        if indexer:
            indexed.append(concurrently(partial(indexer.keys, plain(x), step), device))
        q, latent, shared_key = self._input(x).split(self._splits, 1)
        if self._query:
            query_latent = self._query_norm.for_projection(q)
            if indexer:
                queries = partial(indexer.queries, plain(x), query_latent, step)
                indexed.append(concurrently(queries, device))
            q = self._query(query_latent)
        q = self._write_latents(q.unflatten(1, (heads, -1)), latent, shared_key, step)
        if not self._sparse:
            return self._project(step.attend(self._attend_dense, heads * value, q), x)
        inputs = *self._absorb(q), *(tensor for join in indexed for tensor in join())
        mixed = plain(step.attend(self._attend_sparse, heads * rank, *inputs))
        return self._project(
            join_heads([self._expand(mixed.view(-1, heads, rank), self._rounding)]), x
        )

    def write_cache(self, x: Activations, step: Step) -> None:
        """Only what later tokens will read of these."""
        _, latent, shared_key = self._input(x).split(self._splits, 1)
        no_queries = latent.new_empty(
            len(x), len(self._expansion), self._nope + shared_key.shape[1]
        )
        self._write_latents(no_queries, latent, shared_key, step)
        if self._indexer:
            self._indexer.write_cache(step, *self._indexer.keys(plain(x), step))

    def _write_latents(self, q: Tensor, latent: Tensor, shared_key: Tensor, step: Step) -> Tensor:
        """Returns the queries, rotated."""
        cache, rows = step.cache.of(self._latents, self._layer), step.batch.cache_rows
        latent = self._latent_norm(latent)
        return self._write(q, latent, shared_key, step.rotation, cache, rows, self._scales)

    def _attend_dense(self, step: Step, q: Tensor) -> Activations:
        batch, cache = step.batch, step.cache.of(self._latents, self._layer)
        values: list[Activations] = []
        if batch.decode:
            absorbed = self._absorb(q[batch.decode.tokens])
            values.append(self._expand(self._decode(*absorbed, cache, batch.decode, self._scale)))
        if batch.prefill:
            chunks = batch.prefill.of(q), cache, self._expansion, batch.prefill
            values.append(self._prefill(*chunks, self._scale, step.rounding(self._rounding)))
        return join_heads(values)

    def _attend_sparse(self, step: Step, q: Tensor, q_shared: Tensor, *indexed: Tensor) -> Tensor:
        """Mixtures of latents [T, H * rank]. `indexed` are any indexer's keys and its queries."""
        cache, attend = step.cache.of(self._latents, self._layer), self._attend_selected
        if self._indexer and indexed:
            self._indexer.write_cache(step, *indexed[:2])
            step.selection = self._indexer.select(step, *indexed[2:])
        assert step.selection
        if step.split:
            return self._attend_split((q, q_shared), cache, step).flatten(1)
        if not self._host_cache:
            mixed = attend(q, q_shared, cache, step.selection, self._scale, step.batch.prefill)
            return mixed.flatten(1)
        outputs = [
            attend(q[t], q_shared[t], rows, selection, self._scale)
            for t, rows, selection in self._host_cache(cache, step)
        ]
        return join_phases(outputs).flatten(1)

    def _attend_split(self, absorbed: tuple[Tensor, Tensor], cache: Tensor, step: Step) -> Tensor:
        """Sparse attention in which this rank has all heads of some prefill tokens. Decodes stay
        divided by head."""
        assert step.split and step.selection and step.batch.prefill
        split, first = step.split, step.batch.prefill.tokens.start
        outputs = []
        if first:
            decodes = Selection(*(column[:first] for column in step.selection))
            latent, shared = (part[:first] for part in absorbed)
            outputs.append(self._attend_selected(latent, shared, cache, decodes, self._scale))
        joined = split.to_tokens(torch.cat([part[first:] for part in absorbed], 2))
        latent, shared = joined.split([part.shape[2] for part in absorbed], 2)
        own = Selection(*(column[first:].clone() for column in step.selection))
        chunks = replace(split.own, tokens=slice(0, len(joined)))
        mixed = self._attend_all_heads(latent, shared, cache, own, self._scale, chunks)
        return join_phases([*outputs, split.to_heads(mixed)])

    def _project(self, values: Activations, x: Activations) -> Tensor:
        if self._gate:
            by_head = len(x), len(self._expansion), -1
            values = (plain(values).view(by_head) * self._gate(x).sigmoid_().view(by_head)).flatten(
                1
            )
        return self._output(values)

    def _absorb(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """Queries [T, H, rank] that meet latents directly, and their part for the shared key."""
        absorbed = torch.bmm(q[..., : self._nope].transpose(0, 1), self._to_key)
        return absorbed.transpose(0, 1), q[..., self._nope :]

    def _expand(self, latents: Tensor, rounding: int | None = None) -> Activations:
        if self._expand_few and len(latents) <= self._expand_few.most_tokens:
            return self._expand_few.run(latents)
        return self._expand_latents(latents.contiguous(), self._to_value, rounding)
