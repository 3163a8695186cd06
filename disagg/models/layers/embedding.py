"""The embedding and the LM head, sharded by token id."""

import torch.nn.functional as F
from torch import Tensor

from disagg.models.layers.linear import Linear
from disagg.models.scope import Scope


class EmbeddingAndHead:
    def __init__(
        self,
        root: Scope,
        body: Scope,
        size: int,
        hidden: int,
        *,
        tied: bool,
        embeds: bool,
        has_head: bool,
    ) -> None:
        self._ranks = root.ranks
        self._ids = root.ranks.share(size, "tokens of the vocabulary")
        tied = tied and has_head and not root.has("lm_head.weight")
        if embeds or tied:
            self._embedding = body.tensor("embed_tokens.weight", self._ids, hidden)
        if tied:
            self._head = Linear(self._embedding)
        elif has_head:
            self._head = Linear(root.plain_matrix("lm_head", self._ids, hidden))

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._ranks.size == 1:
            return F.embedding(token_ids, self._embedding)
        rows = token_ids - self._ids.start
        held = rows.clamp(0, self._ids.count - 1)
        x = F.embedding(held, self._embedding).masked_fill_((held != rows)[:, None], 0)
        return self._ranks.sum(x)

    def logits(self, x: Tensor) -> Tensor:
        """fp32 logits of the whole vocabulary, on rank 0. The others get no columns."""
        return self._ranks.gather_columns(self._head.to_float32(x))
