"""Reads node pools and settings from the cluster file, which `ray up` copies to each host."""

import hashlib
import json
import math
import socket
from pathlib import Path
from typing import Any

from disagg.common.errors import ConfigError
from disagg.common.settings import ROLES, ServeConfig

HOME = Path.home() / ".disagg"
CLUSTER_FILE = Path.home() / "ray_bootstrap_config.yaml"


class Plan:
    def __init__(self, cluster: dict[str, Any]) -> None:
        provider = cluster["provider"]
        ours = provider.get("disagg") or {}
        if unknown := set(ours) - {"pools", "serve"}:
            raise ConfigError(f"provider.disagg takes pools and serve, not {unknown.pop()!r}")
        self.head: str | None = provider.get("head_ip")  # a cloud has none, and no pools either
        self.hosts = [self.head, *provider["worker_ips"]] if self.head else []
        self.pools: dict[str, list[str]] = ours.get("pools") or {}
        for role, hosts in self.pools.items():
            if role not in ROLES or not isinstance(hosts, list):
                raise ConfigError(f"pools has a list for prefill and one for decode, not {role!r}")
            if strangers := [host for host in hosts if host not in self.hosts]:
                raise ConfigError(f"{strangers[0]} is in the {role} pool, but not in worker_ips")
        given = (ours.get("serve") or {}).items()
        self.settings: dict[str, Any] = {
            "host": "0.0.0.0",
            "controller_port": 7000,
            "api_key_file": str(HOME / "api-key"),
            "cluster_secret_file": str(HOME / "cluster-secret"),
            **(self._sizes() if self.head else {}),
            **{str(key).replace("-", "_"): value for key, value in given},
            "pools": True,
            "watch_config": True,
            "ray_address": "auto",
        }
        if self.settings.get("model") in (None, "MODEL"):
            raise ConfigError("name a model in the cluster file, as provider.disagg.serve.model")
        if self.settings.get("http_port") == 0 and not self.settings.get("http_socket"):
            raise ConfigError("http_port cannot be 0 here: nobody could learn which port it took")
        for role in ROLES:
            needed = role == "decode" or self.settings.get(role)
            if self.head and needed and not self.pools.get(role):
                raise ConfigError(f"the {role} pool has no host")

    def _sizes(self) -> dict[str, int]:
        """A worker for each host of a pool, on a cluster that will not grow. A lone prefill worker
        is left unasked, so that placement may drop it if its host has room for only one worker."""
        sizes = {role: len(self.pools.get(role, ())) for role in ROLES}
        if sizes["prefill"] == 1:
            del sizes["prefill"]
        return {**sizes, "pool_nodes": len(set().union(*self.pools.values()))}

    @classmethod
    def read(cls) -> "Plan":
        return cls(json.loads(CLUSTER_FILE.read_bytes()))

    def config(self) -> ServeConfig:
        """The settings, validated as `disagg serve` will validate them."""
        draft = HOME / "serve.draft.yaml"
        draft.write_text(json.dumps(self.settings, indent=2))
        return ServeConfig.load(draft, {})

    def places(self, config: ServeConfig, address: str, gpus: int) -> dict[str, int]:
        """How many ranks of each role the host takes: one a GPU, or its part of those asked for."""
        own = [r for r in ROLES if address in map(socket.gethostbyname, self.pools.get(r, ()))]
        places = {}
        for role in own:
            workers, ranks = config.most_workers(role) or config.workers(role), config.ranks(role)
            part = workers / len(self.pools[role])
            # Whole workers, if the host can hold one: placement does not split what fits a node.
            asked = math.ceil(part * ranks) if 0 < gpus < ranks else math.ceil(part) * ranks
            places[role] = max(asked, gpus // len(own), 1)
        return places


def stamp(*facts: object) -> str:
    """A hash of the facts and of the installed source, to tell whether a restart is needed."""
    installed = (HOME / "venv/installed").read_text()
    return hashlib.sha256(json.dumps([installed, facts], sort_keys=True).encode()).hexdigest()[:32]
