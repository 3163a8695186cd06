"""Sizes and opens the prefix cache's host and disk tiers."""

import logging
import os
from collections.abc import Mapping
from glob import glob
from pathlib import Path
from typing import Any

import psutil
import torch

from disagg.common.errors import ConfigError
from disagg.common.host_memory import available_memory
from disagg.common.settings import EngineConfig, Role
from disagg.distributed.process_group import ProcessGroup
from disagg.engine.scheduler.tiers import TierSizes
from disagg.engine.startup.profiling import CPU_CACHE_BYTES
from disagg.kv_cache.disk import HEADER_BYTES, DiskStore, disk_fingerprint
from disagg.kv_cache.mover import Mover
from disagg.kv_cache.moves import Copy, Entry, Kind, Move
from disagg.kv_cache.pools import CachePools
from disagg.models.loader import LoadedModel

log = logging.getLogger(__name__)

HOST_SHARE = 1 / 3  # of a node's free memory, for all of its ranks
STATE_SHARE = 1 / 3  # of the host tier, if the model has recurrent state
MOST_HOST_UNITS = 1 << 20  # by default, since each has a few hundred bytes of index
_FEWEST_CPU_RANKS = 8
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GPU_VENDORS, _GPU_CLASSES = ("0x10de", "0x1002"), ("0x03", "0x12")  # displays and accelerators
_BLOCK_BYTES = 4096  # a file takes whole blocks


def build_tiers(
    config: EngineConfig,
    loaded: LoadedModel,
    document: Mapping[str, Any],
    cache: CachePools,
    role: Role,
    gpu_share: float,
    group: ProcessGroup | None,
) -> tuple[Mover, TierSizes]:
    """It is a collective of the whole worker, whose ranks all get the same sizes. `document` is
    config.json."""
    layout = cache.layout
    numbers = [host_budget(config, cache.device, gpu_share), -layout.page_bytes, -layout.slot_bytes]
    budget, *negated = group.minimum(numbers) if group else numbers
    page_bytes, state_bytes = unit_bytes = [-size for size in negated]
    states = int(budget * STATE_SHARE) // state_bytes if state_bytes else 0
    units = [(budget - states * state_bytes) // max(page_bytes, 1), states]
    if config.prefix_cache_host_gib is None:
        units = [min(count, MOST_HOST_UNITS) for count in units]
    sizes, disk = TierSizes(unit_bytes, units), None
    if config.prefix_cache_dir:
        if not units[Kind.PAGE] or (state_bytes and not states):
            raise ConfigError(
                f"--prefix-cache-dir is written through the host tier, whose {budget} bytes are "
                "too few for this model: raise --prefix-cache-host-gib"
            )
        fingerprint = disk_fingerprint(_describe(loaded, document), layout, loaded.model.ranks.rank)
        disk, entries = _open_disk(Path(config.prefix_cache_dir), fingerprint, cache, role, group)
        sizes = sizes._replace(
            disk_bytes=int(config.prefix_cache_disk_gib * (1 << 30)),
            file_bytes=[-(-(HEADER_BYTES + n) // _BLOCK_BYTES) * _BLOCK_BYTES for n in unit_bytes],
            on_disk=entries,
        )
        log.info("prefix cache: %d entries in %s", len(entries), disk.path)
    try:
        mover = Mover(cache, units, disk)
    except OSError as error:
        message = f"--prefix-cache-host-gib: {budget >> 20} MiB cannot be mapped: {error.strerror}"
        raise ConfigError(message) from None
    if any(units):
        held = f"{units[Kind.PAGE] * layout.page_size} tokens and {units[Kind.STATE]} snapshots"
        log.info("prefix cache: up to %d MiB of host memory, for %s", budget >> 20, held)
    return mover, sizes


def host_budget(config: EngineConfig, device: torch.device, gpu_share: float) -> int:
    """The host tier's bytes on one rank. By default it is a share for each rank that the node
    could hold, since workers may be added later, and the memory is taken only as it fills."""
    available = available_memory()
    if config.prefix_cache_host_gib is not None:
        if (asked := int(config.prefix_cache_host_gib * (1 << 30))) > available:
            raise ConfigError(
                f"--prefix-cache-host-gib {config.prefix_cache_host_gib:g} is for each rank, and "
                f"{available / (1 << 30):.1f} GiB of this host's memory is available"
            )
        return asked
    if device.type != "cuda":
        ranks = max(os.cpu_count() or 1, _FEWEST_CPU_RANKS)
        return min(int(available * HOST_SHARE / ranks), CPU_CACHE_BYTES)
    # A rank is shown only some of its container's GPUs, but the device files of all.
    files = glob("/dev/dri/renderD*" if torch.version.hip else "/dev/nvidia[0-9]*")
    own = max(len(files), torch.cuda.device_count(), 1)

    def share(nbytes: int, gpus: int) -> int:
        ranks = round(gpus / gpu_share)
        latents = (ranks - 1) * (config.host_cache_gib or 0) << 30  # the others' may be to come
        return int(max(nbytes - latents, 0) * HOST_SHARE / ranks)

    # A container may have fewer GPUs than its machine, and yet no limit on its memory.
    machine = psutil.virtual_memory().available, max(own, _gpus_on_the_bus())
    return min(share(available, own), share(*machine))


def _gpus_on_the_bus() -> int:
    def is_gpu(device: Path) -> bool:
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        return vendor.strip() in _GPU_VENDORS and kind.startswith(_GPU_CLASSES)

    return sum(map(is_gpu, _PCI_DEVICES.glob("*")))


def _describe(loaded: LoadedModel, document: Mapping[str, Any]) -> dict[str, Any]:
    """The model, for the disk's fingerprint. It must not change with the release, so it has all of
    config.json, and not the keys that this release reads."""
    in_8_bits, scales, e4m3 = loaded.cache_format
    return {
        "weights": loaded.weights_digest,
        "config": document,
        "dtype": str(loaded.model.dtype).removeprefix("torch."),
        "fp8 cache": [scales, str(e4m3).removeprefix("torch.")] if in_8_bits else None,
    }


def _open_disk(
    root: Path, fingerprint: bytes, cache: CachePools, role: Role, group: ProcessGroup | None
) -> tuple[DiskStore, list[Entry]]:
    """Opens this rank's folder. The driver's entries are the group's, so others drop the rest."""
    unit_bytes = cache.layout.page_bytes, cache.layout.slot_bytes
    if group and not group.is_driver:
        number, listed, _ = Move.decode(group.links[0].recv_bytes())
        disk = DiskStore(root, role, fingerprint, unit_bytes, preferred=number)
        entries = [(copy.kind, key) for copy in listed for key in copy.keys]
        for entry in set(disk.scan()).difference(entries):
            disk.delete(*entry)
        return disk, entries
    disk = DiskStore(root, role, fingerprint, unit_bytes)
    entries = disk.scan()
    for link in group.links if group else ():
        listed = [Copy("read", kind, keys=[k for of, k in entries if of is kind]) for kind in Kind]
        link.send_bytes(Move(disk.number, listed).encode())
    return disk, entries
