"""A model's memory footprint, found by building it on the meta device."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from disagg.distributed.tensor_parallel import ONE_RANK, Ranks
from disagg.models import unimplemented
from disagg.models.loader import cache_format_for, read_family
from disagg.models.model import Model
from disagg.models.quantization.declared import outline_quantized
from disagg.models.quantization.scheme import quantizes_while_loading, read_scheme
from disagg.models.scope import Scope
from disagg_kernels.backends import Kernels

_META = torch.device("meta")
_STORED = {"float32": torch.float32, "float16": torch.float16}


def outline_model(
    document: Mapping[str, Any],
    dtype: torch.dtype,
    *,
    kv_cache_dtype: str = "auto",
    kv_scale_format: str = "auto",
    quantization: str | None = None,
    ranks: Ranks = ONE_RANK,
    drafts: bool = False,
    on_host: bool = False,
    kernels: Kernels | None = None,
) -> Model:
    """Builds what load_model would from this config.json, with meta tensors. It refuses the same
    configs and settings, in the same words."""
    family, config = read_family(document)
    unimplemented.check_before_loading(config, family.activations)
    scheme = read_scheme(config)
    stored = document.get("dtype") or document.get("torch_dtype")
    kernels = kernels or Kernels(torch.device("cpu"))
    root = Scope(
        _Shapes(_STORED.get(str(stored), torch.bfloat16)),
        kernels,
        _META,
        dtype,
        cache_format_for(family, kernels, kv_cache_dtype, kv_scale_format),
        ranks=ranks,
        read_quantized=partial(outline_quantized, scheme),
        to_fp8=quantizes_while_loading(quantization, scheme),
        drafts=drafts,
        on_host=on_host,
    )
    model = family.build(root, config)
    unimplemented.check_unread_keys(config)
    return model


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


class _Shapes:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def has(self, prefix: str) -> bool:
        return False

    def shape_of(self, name: str) -> tuple[int, ...]:
        raise KeyError(name)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=_META)
