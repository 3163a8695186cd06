"""Host cache (HiSparse): MLA latents in host memory, with a buffer of recent rows on the device."""

import mmap
import weakref
from types import SimpleNamespace

import torch
from torch import Tensor

from disagg.common.errors import ConfigError
from disagg.kv_cache.parts import PartLayout
from disagg_kernels.host_cache import MOST_PLACES, OLDEST, Directory

# One selected row in this many, or fewer, shares its hint and is fetched when it need not be.
HINTS_A_PLACE = 32


def reachable_memory(nbytes: int, device: torch.device) -> Tensor:
    """Pinned host memory as a tensor of `device`, which kernels read and write over the bus.
    PyTorch's own pinned memory would be rounded up to a power of two."""
    if device.type == "meta":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    host = torch.frombuffer(memory, dtype=torch.uint8)
    if device.type == "cpu":
        return host
    memory.madvise(mmap.MADV_HUGEPAGE)
    runtime, address = torch.cuda.cudart(), host.data_ptr()
    if error := int(runtime.cudaHostRegister(address, nbytes, 0)):
        message = f"--host-cache-gib: {nbytes >> 20} MiB cannot be pinned (CUDA error {error})"
        raise ConfigError(message)
    weakref.finalize(host, lambda _: runtime.cudaHostUnregister(address), memory).atexit = False
    interface = dict(shape=(nbytes,), typestr="|u1", data=(address, False), version=2)
    holder = SimpleNamespace(__cuda_array_interface__=interface, host=host)
    alias = torch.as_tensor(holder, device=device)
    assert alias.data_ptr() == address
    return alias


class DeviceBuffer:
    """Each slot's recently selected rows of one part, for every layer. They are never transferred
    or prefix-cached, and a slot's are dropped before its request first decodes."""

    def __init__(self, part: PartLayout, slots: int, queries: int, device: torch.device) -> None:
        """Sizes it for requests of up to `queries` tokens in a step."""
        places = (queries + 1) * part.part.selected
        if places > MOST_PLACES:
            raise ConfigError(
                f"--host-cache-gib keeps at most {MOST_PLACES} rows of a request on the device, "
                f"and {queries} tokens a step need {places}: lower --speculative-tokens"
            )
        leading, hints = (len(part.layers), slots), HINTS_A_PLACE * places
        shape = *leading, places, *part.part.shape
        self.rows = torch.zeros(shape, dtype=part.part.dtype, device=device)
        self._directory = Directory.empty(*leading, places=places, hints=hints, device=device)
        self.totals = torch.zeros(2, dtype=torch.int64, device=device)  # found, fetched
        self._views = {
            layer: (Directory(*tables), rows)
            for layer, rows, *tables in zip(part.layers, self.rows, *self._directory, strict=True)
        }

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.rows, *self._directory))

    def of(self, layer: int) -> tuple[Directory, Tensor]:
        return self._views[layer]

    def forget(self, slot: int) -> None:
        self._directory.tags[:, slot].fill_(-1)
        self._directory.ages[:, slot].fill_(OLDEST)
