"""The shapes that decide a rank's time, read from its outline on the meta device."""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any, Literal, NamedTuple

from torch import Tensor

from disagg.kv_cache.parts import CacheLayout
from disagg.models.footprint import Stage, held_bytes, held_under
from disagg.models.layers.block import Block
from disagg.models.layers.indexer import Indexer
from disagg.models.layers.linear import Linear
from disagg.models.layers.mla import Mla
from disagg.models.layers.mlp import Mlp, Moe
from disagg_kernels.quantized.matrix import Quantized

Format = Literal["plain", "channel", "block", "mxfp4"]


class Matrix(NamedTuple):
    """A weight, or a stack of experts' weights."""

    shape: tuple[int, ...]
    nbytes: int
    format: Format

    @property
    def size(self) -> int:
        return prod(self.shape)


class Layer(NamedTuple):
    """One rank's part of a layer. Most layers of a model are equal."""

    attention: Literal["kda", "gqa", "mla", "sparse_mla"]
    projections: tuple[Matrix, ...]
    indexer: tuple[Matrix, ...]
    mlp: tuple[Matrix, ...]  # beside experts: the router and the shared expert
    experts: tuple[Matrix, ...]
    kv_bytes: float  # a token
    index_bytes: float  # a token
    state_bytes: int  # a request
    in_8_bits: bool  # its KV cache


def layers_of(stage: Stage) -> Counter[Layer]:
    """In order of their last use, so that the stage's last layer comes last."""
    layers = [_layer(block, stage.cache) for block in stage.blocks]
    return Counter({x: layers.count(x) for x in reversed(dict.fromkeys(reversed(layers)))})


def _layer(block: Block, whole: CacheLayout) -> Layer:
    attention, indexers = block.attention, list(held_under(block, Indexer))
    cache = CacheLayout([(0, part) for part in attention.parts], whole.page_size, whole.ranks)
    index_bytes = sum(p.unit_bytes for p in cache.parts if p.part.paged and "index" in p.part.name)
    kind: Any = "gqa" if cache.page_bytes else "kda"
    if isinstance(attention, Mla):
        kind = "sparse_mla" if indexers or attention.reuses_selection else "mla"
    own = _weights(held_under(attention, Indexer, Linear, Quantized, Tensor))
    mlp = _weights(held_under(next(held_under(block, Mlp, Moe)), Linear, Quantized, Tensor))
    return Layer(
        kind,
        own,
        _weights(held_under(indexers, Linear, Quantized)),
        tuple(matrix for matrix in mlp if len(matrix.shape) == 2),
        tuple(matrix for matrix in mlp if len(matrix.shape) == 3),
        (cache.page_bytes - index_bytes) / cache.page_size,
        index_bytes / cache.page_size,
        cache.slot_bytes,
        attention.parts[0].dtype.itemsize == 1,
    )


def _weights(held: Iterable[object]) -> tuple[Matrix, ...]:
    """The matrices of products. Outside a Linear, those are stacks of experts or of MLA's heads."""
    found: dict[object, Matrix] = {}
    for x in held:
        if isinstance(x, Quantized):
            by_channel = x.block[1] >= x.shape[-1]
            form: Format = "mxfp4" if x.four_bit else "channel" if by_channel else "block"
            found[id(x)] = Matrix(x.shape, held_bytes(x), form)
        elif isinstance(x, Linear) or (isinstance(x, Tensor) and x.dim() == 3):
            weight = next(held_under(x, Tensor))
            matrix = Matrix(tuple(weight.shape), weight.nbytes, "plain")
            found.setdefault(weight.untyped_storage(), matrix)  # and not its views
    return tuple(found.values())
