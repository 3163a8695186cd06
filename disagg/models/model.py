"""A causal language model: an embedding, blocks, a norm and a head."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from disagg.common.errors import ConfigError
from disagg.kv_cache.parts import CacheLayout
from disagg.kv_cache.pools import CachePools
from disagg.models.fields import Fields
from disagg.models.layers import token_split
from disagg.models.layers.block import Block
from disagg.models.layers.embedding import EmbeddingAndHead
from disagg.models.layers.mtp import MtpLayer, MtpSpec
from disagg.models.layers.norm import RmsNorm
from disagg.models.layers.residual import Residual, Streams, Sum
from disagg.models.layers.rope import Rope
from disagg.models.layers.token_split import PrefillSplit, SplitRows, WholeRows
from disagg.models.sampling import SamplingKernels
from disagg.models.scope import Scope
from disagg.models.stages import stage_layers
from disagg.models.step import Snapshots, Step
from disagg_kernels.batch import Batch


class Model:
    """One rank's part of a model. `blocks` are the `layers` of its pipeline stage. Only the last
    stage has the head and any MTP layer, which is `draft`."""

    def __init__(
        self,
        root: Scope,
        config: Fields,
        make_block: Callable[[Scope], Block],
        rope: Rope | None = None,
        streams: int | None = None,
        make_residual: Callable[[Scope, list[Block]], Callable[[Tensor], Residual]] | None = None,
        draft: MtpSpec | None = None,
    ) -> None:
        if not (root.drafts and draft and config.count("num_nextn_predict_layers", 0, least=0)):
            draft = None
        if root.on_host and not config.get("index_topk"):
            raise ConfigError("--host-cache-gib is for sparse MLA, which this model does not have")
        self.hidden_size = hidden = config.count("hidden_size")
        self.vocab_size = config.count("vocab_size")
        self.max_positions = config.count("max_position_embeddings")
        self.layer_count = count = config.count("num_hidden_layers")
        self.device, self.dtype, self.kernels = root.device, root.dtype, root.kernels
        self.ranks, self._rope, self._streams = root.ranks, rope, streams
        self._splits_attention = bool(config.get("index_topk")) and not root.on_host
        # Before any tensor is read, and before the vocabulary: users size a group by its heads.
        root.ranks.share(config.count("num_attention_heads"), "attention heads")
        outermost = root
        if root.has("language_model"):  # the text half of a checkpoint that also has vision
            root = root.at("language_model")
        body = root.at("model.language_model" if root.has("model.language_model") else "model")

        # Every rank declares the whole KV cache, so other stages' layers are built without weights.
        pipeline, self.layers, every = root.ranks.pipeline, range(count), []
        if pipeline.size > 1:
            every = [make_block(body.outline().at_layer(layer)) for layer in range(count)]
            may_start = [not getattr(block.attention, "reuses_selection", False) for block in every]
            self.layers = stage_layers(may_start, pipeline.size)[pipeline.rank]
        self.has_head, self.has_draft = self.layers.stop == count, draft is not None
        tied = config.flag("tie_word_embeddings", False)
        embeds = not self.layers.start or (self.has_head and self.has_draft)
        self._unloaded = (make_block, body) if root.layerwise else None
        if root.layerwise:
            root, body = root.outline(), body.outline()
        self._vocabulary = EmbeddingAndHead(
            root, body, self.vocab_size, hidden, tied=tied, embeds=embeds, has_head=self.has_head
        )
        self.sampling = SamplingKernels(root.bind, self.vocab_size, root.drafts)
        self.blocks = [make_block(body.at_layer(layer)) for layer in self.layers]
        self._own_residual = make_residual(body, self.blocks) if make_residual else None
        self.draft, every = None, every or list(self.blocks)
        if self.has_head:
            self.norm = RmsNorm(body.at("norm"), hidden, config.number("rms_norm_eps"))
        if draft and self.has_head:
            scope = draft.scope(outermost, body, count)
            self.draft = MtpLayer(scope, config, draft, self._vocabulary, self.norm)
            every.append(self.draft.block)
        elif draft:
            every.append(draft.block(draft.scope(outermost, body, count).outline()))
        self._declared = [(n, part) for n, b in enumerate(every) for part in b.attention.parts]

    def load_block(self, layer: int) -> Block:
        """Reads one layer of a model that was built `layerwise`. The model does not keep it."""
        assert self._unloaded
        make_block, body = self._unloaded
        return make_block(body.at_layer(layer))

    def cache_layout(self, page_size: int, *, whole: bool = False) -> CacheLayout:
        """This rank's KV cache layout, or that of the `whole` model on one rank."""
        layers = range(self.layers.start, self.layers.stop + bool(self.draft))
        layout = CacheLayout(self._declared, page_size, self.ranks.size, layers)
        return layout.whole if whole else layout

    def begin(
        self, batch: Batch, cache: CachePools, snapshots: Snapshots | None = None, spare: int = 0
    ) -> Step:
        """The context of a forward pass. The busiest data-parallel group has `spare` more rows."""
        rotation, ranks = self._rope(batch.positions) if self._rope else None, self.ranks
        step = Step(batch, cache, rotation, WholeRows(ranks, spare), snapshots)
        least = max(token_split.LEAST_TOKENS, ranks.size)
        if ranks.size > 1 and batch.prefill and len(batch.prefill.owners) >= least:
            step.rows = SplitRows(ranks, spare, len(batch.positions))
            step.split = PrefillSplit(ranks, batch.prefill) if self._splits_attention else None
        return step

    def forward(
        self,
        token_ids: Tensor,
        step: Step,
        wanted: Tensor | None = None,
        after_layers: Callable[[int], None] | None = None,
        carried: Sequence[Tensor] = (),
    ) -> Tensor:
        """The last hidden state of the `wanted` rows, or of every token; in an earlier pipeline
        stage it has no columns. `after_layers` hears of each layer launched but the last. Given
        what is `carried` from `before_last_layer`, which may be padded, only that layer runs."""
        pipeline, rows = self.ranks.pipeline, step.rows
        first = self.layers.stop - 1 if carried else self.layers.start
        residual = self._residual_before(first, token_ids, rows, carried)
        # The last MLP can skip the other rows, unless ranks or groups would have to agree on them.
        prunes = wanted is not None and self.has_head and self.ranks.data.size == 1
        prunes = prunes and wanted is not None and not (isinstance(rows, SplitRows) and len(wanted))
        for layer, block in enumerate(self.blocks[first - self.layers.start :], first):
            if layer > first and after_layers:
                after_layers(layer)
            block(residual, step, wanted if prunes and layer == self.layer_count - 1 else None)
        if not self.has_head:
            for tensor in residual.carried(self.layers.stop):
                pipeline.send(tensor, pipeline.rank + 1)
            count = len(token_ids if wanted is None else wanted)
            return token_ids.new_empty(count, 0, dtype=self.dtype)
        if prunes:
            return residual.result()
        hidden = rows.gather(residual.result())
        return hidden if wanted is None else hidden.index_select(0, wanted)

    def before_last_layer(
        self, token_ids: Tensor, step: Step, received: Sequence[Tensor]
    ) -> list[Tensor]:
        """Runs this stage's other layers on what it has `received`, and returns their residual."""
        residual = self._residual_before(self.layers.start, token_ids, step.rows, received)
        for block in self.blocks[:-1]:
            block(residual, step)
        return residual.carried(self.layers.stop - 1)

    def incoming(self, tokens: int) -> list[Tensor]:
        """New tensors for what the pipeline stage before this one sends of so many tokens."""
        first = self.layers.start
        return self.start_residual(self._blank(tokens)).carried(first) if first else []

    def _residual_before(
        self, layer: int, token_ids: Tensor, rows: WholeRows, given: Sequence[Tensor]
    ) -> Residual:
        """From the embedding, from what is `given` (which may be padded), or from a stage."""
        if not layer:
            return self.start_residual(rows.take(self._vocabulary.embed(token_ids)))
        residual = self.start_residual(rows.take(self._blank(len(token_ids))))
        for n, tensor in enumerate(residual.carried(layer)):
            if given:
                tensor.copy_(given[n][tuple(map(slice, tensor.shape))])
            else:
                self.ranks.pipeline.receive(tensor, self.ranks.pipeline.rank - 1)
        return residual

    def _blank(self, tokens: int) -> Tensor:
        return torch.empty(tokens, self.hidden_size, dtype=self.dtype, device=self.device)

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 logits of the whole vocabulary on the driver rank. Other ranks get no columns."""
        return self._vocabulary.logits(self.norm(hidden)) if self.has_head else hidden

    def start_residual(self, x: Tensor) -> Residual:
        if self._own_residual:
            return self._own_residual(x)
        return Streams(x, self._streams) if self._streams else Sum(x)
