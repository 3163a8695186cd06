"""Start-up arguments of a worker's Ray actors."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from disagg.cluster.packing import Demand, Share
from disagg.common import hub
from disagg.common.credentials import ClusterCredentials
from disagg.common.errors import ModelError
from disagg.common.settings import Role, ServeConfig
from disagg.v1.controller_pb2 import Model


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

    def of_model(self, model: Model) -> "WorkerSpec":
        """With the settings that a worker of its role and this model has."""
        config = self.config.for_role(self.role)
        config = replace(config, model=model.source, revision=model.revision or None)
        return self._replace(config=config, folder=Path(model.folder))

    def local_folder(self) -> Path:
        """The checkpoint on this node, downloaded if need be. The head may have no weights."""
        with contextlib.suppress(ModelError):
            hub.weight_files(self.folder)
            return self.folder
        return hub.locate(self.config.model, self.folder.name, self.config.download_dir)
