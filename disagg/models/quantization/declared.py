"""Predicts from a config's patterns which modules are quantized, for a dry run."""

import re
from functools import cache

import torch

from disagg.common.errors import ModelError
from disagg.models.quantization.formats import CHANNEL
from disagg.models.quantization.scheme import Scheme
from disagg_kernels.packing import E4M3
from disagg_kernels.quantized.matrix import Quantized

# A config's patterns use the names of its checkpoint, which may be any of these.
_ROOTS = "model.", "model.language_model.", "language_model.model.", "language_model."
_SCALES = dict(fp8=torch.float32, mxfp4=torch.uint8, nvfp4=E4M3, int4=torch.bfloat16)
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def outline_quantized(scheme: Scheme, module: str, rows: int, columns: int) -> Quantized | None:
    """What read_quantized would give, with tensors that have only shapes."""
    targets = scheme.targets
    if module == "lm_head":  # tools spare it unless they name it, and not all say so
        targets = {f: tuple(p for p in own if "lm_head" in p) for f, own in targets.items()}
    found = next((f for f, patterns in targets.items() if _is_named(module, patterns)), None)
    if found is None or _is_named(module, scheme.ignored):
        return None
    if found.rows is None:
        found = CHANNEL  # as it is held
    stored, dtype = (columns // 2, torch.uint8) if found.four_bit else (columns, E4M3)
    values = torch.empty(rows, stored, dtype=dtype, device="meta")
    scales = values.new_empty(found.grid_of(rows, columns), dtype=_SCALES[found.encoding])
    row_scales = values.new_empty(rows, dtype=torch.float32) if found.encoding == "nvfp4" else None
    return Quantized(values, scales, found.block_of(rows, columns), row_scales)


@cache  # a planner outlines a model many times, and a config may list a thousand patterns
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
