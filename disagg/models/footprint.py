"""The memory that a model would take, found by building it from its config with no weights."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from disagg.errors import ModelError
from disagg.models import unimplemented
from disagg.models.loader import cache_format_for, read_family
from disagg.models.model import Model
from disagg.models.quantisation.scheme import CHANNEL, Scheme, quantises_while_loading, read_scheme
from disagg.models.ranks import ONE_RANK, Ranks
from disagg.models.scope import Scope
from disagg_kernels.backends import Kernels
from disagg_kernels.packing import E4M3
from disagg_kernels.quantised.matrix import Quantised

META = torch.device("meta")
_STORED = {"float32": torch.float32, "float16": torch.float16}
# A config's patterns use the names of its checkpoint, which may be any of these.
_ROOTS = "model.", "model.language_model.", "language_model.model."
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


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
    """What load_model would build from this config.json, with tensors that have only shapes. It
    refuses the same configs and settings, in the same words."""
    family, config = read_family(document)
    unimplemented.check_before_loading(config, family.activations)
    scheme = read_scheme(config)
    stored = document.get("dtype") or document.get("torch_dtype")
    kernels = kernels or Kernels(torch.device("cpu"))
    root = Scope(
        _Shapes(_STORED.get(str(stored), torch.bfloat16)),
        kernels,
        META,
        dtype,
        cache_format_for(family, kernels, kv_cache_dtype, kv_scale_format),
        ranks=ranks,
        read_quantised=partial(_declared, scheme),
        to_fp8=quantises_while_loading(quantization, scheme),
        drafts=drafts,
        on_host=on_host,
    )
    model = family.build(root, config)
    unimplemented.check_unread_keys(config)
    return model


def held_bytes(model: Model) -> int:
    """Of every tensor that the model keeps; views of one tensor count once."""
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
        return torch.empty(shape, dtype=self._dtype, device=META)


def _declared(scheme: Scheme, module: str, rows: int, columns: int) -> Quantised | None:
    found = next((f for f, targets in scheme.targets.items() if _is_named(module, targets)), None)
    if found is None or _is_named(module, scheme.ignored):
        return None
    if found.rows is None:
        found = CHANNEL  # as it is held
    dtypes = (torch.uint8, torch.uint8) if found.four_bit else (E4M3, torch.float32)
    return Quantised(
        torch.empty(
            rows, columns // 2 if found.four_bit else columns, dtype=dtypes[0], device=META
        ),
        torch.empty(found.grid_of(rows, columns), dtype=dtypes[1], device=META),
        found.block_of(rows, columns),
    )


def _is_named(module: str, patterns: tuple[str, ...]) -> bool:
    """A pattern is "Linear", "re:" and a regular expression, or some of a name's dotted parts."""
    tail = module.removeprefix("model.")
    tails = {tail, tail.replace(".mlp.", ".block_sparse_moe.")} if "experts." in tail else {tail}
    if ".experts." in tail:
        ends = (name.rpartition(".") for name in tails)
        tails = tails | {f"{expert}.{_NUMBERED[matrix]}" for expert, _, matrix in ends}
    expression = _expression(patterns)
    return any(expression.match(root + name) for root in ("", *_ROOTS) for name in tails)


@cache
def _expression(patterns: tuple[str, ...]) -> re.Pattern[str]:
    def translated(pattern: str) -> str:
        if pattern.startswith("re:"):
            return f"(?:{pattern[3:]})"
        parts = re.escape(pattern).replace(r"\*", ".*")
        return "" if pattern == "Linear" else rf"(?:.*\.)?{parts}(?:\.|$)"

    try:
        return re.compile("|".join(map(translated, patterns)) if patterns else "(?!)")
    except re.error as error:
        raise ModelError(f"config.json: quantization_config has a bad pattern: {error}") from None
