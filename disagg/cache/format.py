"""How paged parts hold their values: in the model's dtype, or in 8 bits."""

from typing import NamedTuple, cast

from disagg.errors import ConfigError
from disagg_kernels.packing import ScaleFormat


class CacheFormat(NamedTuple):
    """Per-request state is never narrowed."""

    in_8_bits: bool = False
    scales: ScaleFormat | None = None  # of packed MLA records and of the indexer's keys

    def __str__(self) -> str:
        if self.scales:
            return f"fp8_ds_mla with {self.scales} scales"
        return "fp8" if self.in_8_bits else "unquantised"


def choose_format(dtype: str, scales: str, family_scales: ScaleFormat | None) -> CacheFormat:
    """From --kv-cache-dtype and --kv-scale-format. A family without MLA has no scale format."""
    if dtype == "fp8_ds_mla" and not family_scales:
        raise ConfigError("--kv-cache-dtype fp8_ds_mla is for MLA models; this one takes fp8")
    if scales == "auto":
        return CacheFormat() if dtype == "auto" else CacheFormat(True, family_scales)
    if dtype == "auto" or not family_scales:
        raise ConfigError("--kv-scale-format needs an MLA model and --kv-cache-dtype fp8_ds_mla")
    return CacheFormat(True, cast(ScaleFormat, scales))
