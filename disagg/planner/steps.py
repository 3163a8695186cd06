"""A step as one rank sees it: how its tokens are divided, and the collectives that it runs.

This mirrors Model.forward. A test compares the two, byte for byte.
"""

from collections.abc import Iterator
from typing import NamedTuple

from disagg.common.layout import Layout
from disagg.engine.runner import piecewise_graphs
from disagg.models.fields import Fields
from disagg.models.layers import token_split
from disagg.planner.hardware import Collective
from disagg.planner.shapes import Layer


class Step(NamedTuple):
    """A chunk of one prompt, or a token for each of several requests."""

    config: Fields
    layout: Layout
    itemsize: int  # of an activation
    tokens: int  # of the busiest data-parallel group; the others are padded to it
    context: int  # tokens before them, in each request
    sampled: int  # rows that get logits
    decoding: bool = False
    busy_groups: int = 1

    @property
    def splits(self) -> bool:
        """Whether the tensor-parallel ranks divide the tokens."""
        least = max(token_split.LEAST_TOKENS, self.layout.tensor)
        return self.layout.tensor > 1 and not self.decoding and self.tokens >= least

    @property
    def piecewise(self) -> bool:
        """Whether piecewise graphs can run it."""
        return self.tokens <= piecewise_graphs.most_tokens(self.layout.tensor)

    @property
    def own_tokens(self) -> int:
        """The rows of a rank's residual."""
        return -(-self.tokens // self.layout.tensor) if self.splits else self.tokens

    @property
    def row_bytes(self) -> int:
        return self.config.count("hidden_size") * self.itemsize

    def for_the_last_mlp(self) -> "Step":
        """It skips the rows that are not sampled, unless ranks would have to agree on them."""
        if self.layout.data > 1 or (self.splits and self.sampled):
            return self
        return self._replace(tokens=self.sampled)


def attention_collectives(step: Step, layer: Layer) -> Iterator[Collective]:
    yield from _around_a_sublayer(step)
    if step.splits and layer.attention == "sparse_mla":  # from heads to tokens, and back
        rank, shared = step.config.count("kv_lora_rank"), step.config.get("qk_rope_head_dim") or 0
        nbytes = step.own_tokens * step.config.count("num_attention_heads") * step.itemsize
        yield Collective("all_to_all", "tensor", nbytes * (rank + shared))
        yield Collective("all_to_all", "tensor", nbytes * rank)


def mlp_collectives(step: Step, layer: Layer) -> Iterator[Collective]:
    yield from _around_a_sublayer(step)
    if not layer.experts:
        return
    row_bytes, rows = layer.experts[0].shape[2] * step.itemsize, step.tokens * step.layout.data
    if step.layout.data > 1:
        yield Collective("all_gather", "data", rows * row_bytes)
        yield Collective("all_gather", "data", rows * step.config.count("num_experts_per_tok") * 8)
        yield Collective("reduce_scatter", "data", rows * row_bytes)
    if step.layout.tensor > 1 and step.config.get("routed_expert_hidden_size"):
        yield Collective("all_reduce", "tensor", step.tokens * row_bytes)


def end_collectives(step: Step, layers: range) -> Iterator[Collective]:
    """Those before and after a stage's layers."""
    config, (tensor, _, pipeline, _) = step.config, step.layout
    if layers.start == 0 and pipeline > 1 and step.decoding:  # every stage waits for it at once
        yield Collective("broadcast", "pipeline", step.tokens * 8)
    if layers.start == 0 and tensor > 1:  # the embedding
        yield Collective("all_reduce", "tensor", step.tokens * step.row_bytes)
    if layers.stop < config.count("num_hidden_layers"):
        nbytes = step.own_tokens * step.row_bytes
        yield Collective("send", "pipeline", nbytes * config.count("hc_mult", 1))
        if banked := config.get("attn_res_block_size"):
            yield Collective("send", "pipeline", nbytes * -(-layers.stop // banked))
        return
    if tensor > 1 and step.decoding:  # the driver's tokens
        yield Collective("broadcast", "tensor", step.tokens * 8)
    if step.for_the_last_mlp().splits:
        yield Collective("all_gather", "tensor", step.own_tokens * tensor * step.row_bytes)
    if tensor > 1 and step.sampled:
        yield Collective("gather", "tensor", step.sampled * config.count("vocab_size") * 4)


def _around_a_sublayer(step: Step) -> Iterator[Collective]:
    if step.splits:
        nbytes = step.own_tokens * step.layout.tensor * step.row_bytes
        yield Collective("all_gather", "tensor", nbytes)
        yield Collective("reduce_scatter", "tensor", nbytes)
    elif step.layout.tensor > 1:
        yield Collective("all_reduce", "tensor", step.tokens * step.row_bytes)
