"""The embedding and the LM head, sharded by token id."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from disagg.distributed.tensor_parallel import Share
from disagg.models.layers.linear import Linear, Projection, SideBySide
from disagg.models.scope import Scope

# A quantized head is cut into matrices of this many rows, as the self-check dequantizes each.
QUANTIZED_ROWS = 32768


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
        name = body.spelling("embed_tokens.weight", "word_embeddings.weight")
        self._embedding = body.tensor(name, self._ids, hidden) if embeds or tied else None
        self._head: Projection | None = None
        if tied and self._embedding is not None:
            self._head = root.dense(self._embedding)
        elif has_head:
            self._head = _head(replace(root, to_fp8=False), self._ids, hidden)

    @property
    def ends(self) -> tuple[Tensor | None, Projection | None]:
        """The embedding and the head, which hold one tensor if they are tied."""
        return self._embedding, self._head

    def embed(self, token_ids: Tensor) -> Tensor:
        assert self._embedding is not None
        if self._ranks.size == 1:
            return F.embedding(token_ids, self._embedding)
        rows = token_ids - self._ids.start
        held = rows.clamp(0, self._ids.count - 1)
        x = F.embedding(held, self._embedding).masked_fill_((held != rows)[:, None], 0)
        return self._ranks.sum(x)

    def logits(self, x: Tensor) -> Tensor:
        """fp32 logits of the whole vocabulary, on rank 0. The others get no columns."""
        assert self._head
        logits = (
            self._head.to_float32(x) if isinstance(self._head, Linear) else self._head(x).float()
        )
        return self._ranks.gather_columns(logits)


def _head(root: Scope, ids: Share, hidden: int) -> Projection:
    if not root.read_quantized(root.prefix + "lm_head", ids.whole, hidden):
        return root.dense(root.tensor("lm_head.weight", ids, hidden))
    end = ids.start + ids.count
    firsts = range(ids.start, end, QUANTIZED_ROWS)
    pieces = (Share(ids.whole, first, min(QUANTIZED_ROWS, end - first)) for first in firsts)
    return SideBySide([root.linear(hidden, lm_head=rows) for rows in pieces])
