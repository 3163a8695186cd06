"""A model's memory footprint, found by building it on the meta device."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from disagg.kv_cache.parts import CacheLayout
from disagg.models.layers.block import Block
from disagg.models.layers.embedding import EmbeddingAndHead
from disagg.models.loader import build_model
from disagg.models.model import Model
from disagg.models.quantization.declared import outline_quantized
from disagg.models.scope import META, Scope, Shapes
from disagg.models.stages import stage_layers
from disagg_kernels.backends import Kernels

_STORED = {"float32": torch.float32, "float16": torch.float16}
T = TypeVar("T")


class Stage(NamedTuple):
    """What one rank of a pipeline stage holds."""

    layers: range
    blocks: list[Block]
    weight_bytes: int
    cache: CacheLayout


def outline_model(
    document: Mapping[str, Any], dtype: torch.dtype, kernels: Kernels | None = None, **settings: Any
) -> Model:
    """Builds what load_model would from this config.json, with meta tensors."""
    stored = _STORED.get(str(document.get("dtype") or document.get("torch_dtype")), torch.bfloat16)
    root = Scope(Shapes(stored), kernels or Kernels(torch.device("cpu")), META, dtype)
    return build_model(document, root, outline_quantized, **settings)[0]


def outline_stages(model: Model, count: int, page_size: int) -> list[Stage]:
    """Cuts the outline of a whole model into stages, which is far quicker than building each."""
    may_start = [not getattr(block.attention, "reuses_selection", False) for block in model.blocks]
    vocabulary = next(held_under(model, EmbeddingAndHead))
    embedding, head = vocabulary.ends
    norm_bytes = held_bytes(model.norm)
    everywhere = held_bytes(model) - held_bytes([model.blocks, model.draft, vocabulary])
    everywhere -= 0 if model.draft else norm_bytes  # an MTP layer holds the final norm too
    whole, stages = model.cache_layout(page_size), []
    for layers in stage_layers(may_start, count):
        blocks, last = model.blocks[layers.start : layers.stop], layers.stop == model.layer_count
        ends = [embedding] * (layers.start == 0), [head, model.draft] * last
        weights = everywhere + held_bytes([blocks, ends]) + norm_bytes * (last and not model.draft)
        cached = range(layers.start, layers.stop + (last and model.has_draft))
        stages.append(Stage(layers, blocks, weights, whole.on_another(whole.ranks, cached)))
    return stages


def held_bytes(holder: object) -> int:
    """The bytes of every tensor that a model or a layer keeps; views of one tensor count once."""
    storages = {tensor.untyped_storage() for tensor in held_under(holder, Tensor)}
    return sum(storage.nbytes() for storage in storages)


def held_under(holder: object, *kinds: type[T], seen: set[int] | None = None) -> Iterator[T]:
    """The objects of these kinds that a model or a layer keeps, without looking inside them."""
    seen = set() if seen is None else seen
    if id(holder) in seen:
        return
    seen.add(id(holder))
    if isinstance(holder, kinds):
        yield holder
        return
    held: Iterable[object] = ()
    if isinstance(holder, list | tuple):
        held = holder
    elif isinstance(holder, partial):
        held = *holder.args, *holder.keywords.values()
    elif isinstance(holder, FunctionType):
        held = [cell.cell_contents for cell in holder.__closure__ or ()]
    elif type(holder).__module__.startswith("disagg.models."):
        held = vars(holder).values()
    for item in held:
        yield from held_under(item, *kinds, seen=seen)
