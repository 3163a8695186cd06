"""A causal language model: an embedding, blocks, a norm and a head."""

from collections.abc import Callable

from torch import Tensor

from disagg.common.errors import ConfigError
from disagg.kv_cache.parts import CacheLayout
from disagg.kv_cache.pools import CachePools
from disagg.models.fields import Fields
from disagg.models.layers.block import Block
from disagg.models.layers.embedding import EmbeddingAndHead
from disagg.models.layers.mtp import MtpLayer, MtpSpec
from disagg.models.layers.norm import RmsNorm
from disagg.models.layers.residual import Residual, Streams, Sum
from disagg.models.layers.rope import Rope
from disagg.models.scope import Scope
from disagg.models.step import Snapshots, Step
from disagg_kernels.batch import Batch
from disagg_kernels.sampling import pick_tokens


class Model:
    def __init__(
        self,
        root: Scope,
        config: Fields,
        make_block: Callable[[Scope], Block],
        rope: Rope | None = None,
        streams: int | None = None,
        make_residual: Callable[[Scope], Callable[[Tensor], Residual]] | None = None,
        draft: MtpSpec | None = None,
    ) -> None:
        if root.drafts and not (draft and config.count("num_nextn_predict_layers", 0, least=0)):
            raise ConfigError("--speculative-tokens: this model has no draft (MTP) layer")
        if root.on_host and not config.get("index_topk"):
            raise ConfigError("--host-cache-gib is for sparse MLA, which this model does not have")
        self.hidden_size = hidden = config.count("hidden_size")
        self.vocab_size = config.count("vocab_size")
        self.max_positions = config.count("max_position_embeddings")
        self.device, self.dtype, self.kernels = root.device, root.dtype, root.kernels
        self.ranks, self._rope, self._streams = root.ranks, rope, streams
        # Before any tensor is read, and before the vocabulary: users size a group by its heads.
        root.ranks.share(config.count("num_attention_heads"), "attention heads")
        if root.has("language_model"):  # the text half of a checkpoint that also has vision
            root = root.at("language_model")
        body = root.at("model.language_model" if root.has("model.language_model") else "model")
        tied = config.flag("tie_word_embeddings", False)
        self._vocabulary = EmbeddingAndHead(root, body, self.vocab_size, hidden, tied=tied)
        self.pick_tokens = root.bind(pick_tokens, vocabulary=self.vocab_size)
        self.blocks = [
            make_block(body.at_layer(layer)) for layer in range(config.count("num_hidden_layers"))
        ]
        self._own_residual = make_residual(body) if make_residual else None
        self._norm = RmsNorm(body.at("norm"), hidden, config.number("rms_norm_eps"))
        self.draft = None
        if draft and root.drafts:
            scope = body.at_layer(len(self.blocks))
            self.draft = MtpLayer(scope, config, draft, self._vocabulary, self._norm)

    def cache_layout(self, page_size: int, *, whole: bool = False) -> CacheLayout:
        """This rank's KV cache layout, or that of the `whole` model on one rank."""
        blocks = [*self.blocks, self.draft.block] if self.draft else self.blocks
        declared = ((n, part) for n, b in enumerate(blocks) for part in b.attention.parts)
        return CacheLayout(declared, page_size, 1 if whole else self.ranks.size)

    def begin(self, batch: Batch, cache: CachePools, snapshots: Snapshots | None = None) -> Step:
        return Step(batch, cache, self._rope(batch.positions) if self._rope else None, snapshots)

    def forward(
        self,
        token_ids: Tensor,
        step: Step,
        wanted: Tensor | None = None,
        after_layers: Callable[[int], None] | None = None,
    ) -> Tensor:
        """The last hidden state of the `wanted` rows, or of every token. `after_layers` is told
        each time that more layers, but not all, have been launched."""
        residual = self._start_residual(self._vocabulary.embed(token_ids))
        for launched, block in enumerate(self.blocks):
            if launched and after_layers:
                after_layers(launched)
            block(residual, step, wanted if block is self.blocks[-1] else None)
        return residual.result()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(self._norm(hidden))

    def _start_residual(self, x: Tensor) -> Residual:
        if self._own_residual:
            return self._own_residual(x)
        return Streams(x, self._streams) if self._streams else Sum(x)
