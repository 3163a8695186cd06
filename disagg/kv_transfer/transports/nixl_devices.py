"""Whether a rank uses NIXL, and on which network devices.

Left alone, UCX listens on every interface, and NIXL checks no secret.
"""

import importlib.util
import ipaddress
import logging
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from disagg.common.errors import ConfigError

log = logging.getLogger(__name__)

ADAPTERS, DEVICE_FILES = Path("/sys/class/infiniband"), Path("/dev/infiniband")
INSTALL = "pip install 'disagg[nixl]'"


class Devices(NamedTuple):
    names: list[str]  # as UCX_NET_DEVICES lists them
    rdma: bool
    ipv6: bool


def is_installed() -> bool:
    return importlib.util.find_spec("nixl") is not None


def choose_devices(transport: str, host: str, mutual_tls: bool) -> Devices | None:
    """NIXL's devices for a rank that listens on `host`, or None for no NIXL. It logs why."""
    if transport == "grpc":
        return None
    if transport == "nixl":
        devices = devices_for(host)
        if mutual_tls:
            log.warning("--kv-transport nixl moves the KV cache outside mutual TLS")
    elif ipaddress.ip_address(host).is_loopback:
        return None  # there is no other host
    elif obstacle := _obstacle(mutual_tls):
        log.info("KV transfers between hosts take gRPC: %s", obstacle)
        return None
    else:
        devices = Devices(_allowed(rdma_ports()), True, ":" in host)
    way = "RDMA" if devices.rdma else "shared memory or TCP"
    log.info("KV transfers take NIXL, by %s on %s", way, ", ".join(devices.names))
    return devices


def devices_for(host: str) -> Devices:
    """The RDMA ports, or with none the interface of `host`. A rank on loopback stays there."""
    address = ipaddress.ip_address(host)
    if not address.is_loopback and (ports := _allowed(rdma_ports())):
        return Devices(ports, True, address.version == 6)
    if not _allowed([interface := _interface_of(host)]):
        raise ConfigError(
            f"UCX_NET_DEVICES names neither {interface}, where this worker listens, nor an RDMA "
            "port that it may use"
        )
    return Devices([interface], False, address.version == 6)


def rdma_ports() -> list[str]:
    """The active ports that this process can open. A container sees the host's others too."""
    return [
        f"{adapter.name}:{state.parent.name}"
        for adapter in sorted(ADAPTERS.glob("*"))
        if any((DEVICE_FILES / v.name).exists() for v in adapter.glob("device/infiniband_verbs/*"))
        for state in sorted(adapter.glob("ports/*/state"))
        if state.read_text().split()[-1] == "ACTIVE"
    ]


def _obstacle(mutual_tls: bool) -> str | None:
    if mutual_tls:
        return "NIXL would leave mutual TLS"
    if not rdma_ports():
        return "this host has no active RDMA port"
    if not _allowed(rdma_ports()):
        return "UCX_NET_DEVICES names no active RDMA port"
    return None if is_installed() else f"for RDMA, {INSTALL}"


def _allowed(names: list[str]) -> list[str]:
    """UCX_NET_DEVICES may narrow the choice, but never widens it."""
    asked = os.environ.get("UCX_NET_DEVICES") or "all"
    listed, excludes = set(asked.removeprefix("^").split(",")), asked.startswith("^")
    return [n for n in names if bool({"all", n, n.partition(":")[0]} & listed) != excludes]


def _interface_of(host: str) -> str:
    if ipaddress.ip_address(host).is_loopback:
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if any(a.address == host for a in addresses):
            return name
    raise ConfigError(f"--kv-transport nixl: no network interface has the address {host}")
