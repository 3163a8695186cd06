"""Start-up arguments of a worker's Ray actors."""

from pathlib import Path
from typing import NamedTuple

from disagg.cluster.placement import Share
from disagg.common import hub
from disagg.common.credentials import ClusterCredentials
from disagg.common.settings import Role, ServeConfig


class WorkerSpec(NamedTuple):
    id: str
    role: Role
    config: ServeConfig
    folder: Path  # where the command found the model
    share: Share  # of each rank
    credentials: ClusterCredentials

    @property
    def ranks(self) -> int:
        return self.config.ranks(self.role)

    def local_folder(self) -> Path:
        """The checkpoint on this node, downloaded if need be. With --pools the head has none."""
        from_the_hub = self.folder.parent.name == "snapshots"
        if self.folder.is_dir() and not (self.config.pools and from_the_hub):
            return self.folder
        return hub.locate(self.config.model, self.folder.name)
