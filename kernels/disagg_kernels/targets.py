"""GPU architectures, and the features that kernels may use on each."""

from functools import cache
from typing import NamedTuple

import torch


class Target(NamedTuple):
    name: str  # sm_90, gfx942, ... or cpu

    @property
    def rocm(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def large_tiles(self) -> bool:
        """Whether the GPU has an H100's shared memory.

        Triton's launches use the tiles that were tuned on an H100, as the interpreter does.
        The others fit the shared memory of the smallest GPUs: 99 KiB of NVIDIA's, 64 of AMD's.
        """
        return self.name in ("sm_90", "cpu")

    @property
    def e4m3(self) -> torch.dtype:
        """Its 8-bit float. In fnuz the same bits mean half as much, and 0x80 is the only NaN."""
        return torch.float8_e4m3fnuz if self.name == "gfx942" else torch.float8_e4m3fn

    @property
    def multiplies_fp8(self) -> bool:
        """gfx90a has no such instructions, but Triton converts there in software."""
        return self.name != "gfx90a"

    @property
    def fp8_obstacle(self) -> str | None:
        if self.name.startswith("sm_") and int(self.name[3:]) < 89:
            return f"fp8 needs compute capability 8.9, and this GPU is {self.name}"
        return None


@cache
def target_of(device: torch.device) -> Target:
    return Target(_name_of(device))


@cache
def e4m3_of(device: torch.device) -> torch.dtype:
    """The fp8 dtype of caches and weights on this device."""
    return target_of(device).e4m3


def _name_of(device: torch.device) -> str:
    if device.type != "cuda" or not torch.cuda.is_available():
        return "cpu"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.partition(":")[0]  # gfx942:sramecc+:xnack-
    return f"sm_{properties.major}{properties.minor}"
