"""Start-up arguments of a worker's Ray actors."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from disagg.cluster.packing import Demand, Share
from disagg.common import hub
from disagg.common.credentials import ClusterCredentials
from disagg.common.settings import Role, ServeConfig


class WorkerSpec(NamedTuple):
    id: str
    role: Role
    config: ServeConfig
    folder: Path  # where the command found the model
    demands: Mapping[Role, Demand]
    credentials: ClusterCredentials
    environment: Mapping[str, str] = {}  # the command's variables that its ranks need
    node: str | None = None  # where placement wants it

    @property
    def demand(self) -> Demand:
        return self.demands[self.role]

    @property
    def share(self) -> Share:
        return self.demand.share

    @property
    def ranks(self) -> int:
        return self.config.ranks(self.role)

    def local_folder(self) -> Path:
        """The checkpoint on this node, downloaded if need be. With --pools the head has none."""
        from_the_hub = self.folder.parent.name == "snapshots"
        if self.folder.is_dir() and not (self.config.pools and from_the_hub):
            return self.folder
        return hub.locate(self.config.model, self.folder.name, self.config.download_dir)
