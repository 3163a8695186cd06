"""The KV cache's number format: the model's dtype, or fp8."""

from typing import NamedTuple, cast

import torch

from disagg.common.errors import ConfigError
from disagg_kernels.packing import E4M3, ScaleFormat


class CacheFormat(NamedTuple):
    """The format of paged parts. Recurrent state is never quantised."""

    in_8_bits: bool = False
    scales: ScaleFormat | None = None  # of packed MLA records and of the indexer's keys
    e4m3: torch.dtype = E4M3  # what those 8 bits are

    def __str__(self) -> str:
        if not self.in_8_bits:
            return "unquantized"
        name = f"fp8_ds_mla with {self.scales} scales" if self.scales else "fp8"
        return name if self.e4m3 == E4M3 else f"{name} in e4m3fnuz"


def choose_format(
    dtype: str, scales: str, family_scales: ScaleFormat | None, e4m3: torch.dtype = E4M3
) -> CacheFormat:
    """Resolves --kv-cache-dtype and --kv-scale-format. Only MLA families have a scale format."""
    if dtype == "fp8_ds_mla" and not family_scales:
        raise ConfigError("--kv-cache-dtype fp8_ds_mla is for MLA models; this one takes fp8")
    if scales == "auto":
        return CacheFormat() if dtype == "auto" else CacheFormat(True, family_scales, e4m3)
    if dtype == "auto" or not family_scales:
        raise ConfigError("--kv-scale-format needs an MLA model and --kv-cache-dtype fp8_ds_mla")
    return CacheFormat(True, cast(ScaleFormat, scales), e4m3)
