"""A model's memory footprint, found by building it on the meta device."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from disagg.models.loader import build_model
from disagg.models.model import Model
from disagg.models.quantization.declared import outline_quantized
from disagg.models.scope import META, Scope, Shapes
from disagg_kernels.backends import Kernels

_STORED = {"float32": torch.float32, "float16": torch.float16}


def outline_model(
    document: Mapping[str, Any], dtype: torch.dtype, kernels: Kernels | None = None, **settings: Any
) -> Model:
    """Builds what load_model would from this config.json, with meta tensors."""
    stored = _STORED.get(str(document.get("dtype") or document.get("torch_dtype")), torch.bfloat16)
    root = Scope(Shapes(stored), kernels or Kernels(torch.device("cpu")), META, dtype)
    return build_model(document, root, outline_quantized, **settings)[0]


def held_bytes(model: Model) -> int:
    """The bytes of every tensor that the model keeps; views of one tensor count once."""
    storages = {tensor.untyped_storage() for tensor in _tensors_under(model, set())}
    return sum(storage.nbytes() for storage in storages)


def _tensors_under(holder: object, seen: set[int]) -> Iterator[Tensor]:
    if id(holder) in seen:
        return
    seen.add(id(holder))
    if isinstance(holder, Tensor):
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
        yield from _tensors_under(item, seen)
