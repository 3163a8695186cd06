"""What a gateway holds of one of the fleet's models. During a rollout there are two."""

from dataclasses import dataclass, field

from disagg.gateway.model_info import ModelInfo
from disagg.gateway.validation import Limits
from disagg.v1.controller_pb2 import Model


@dataclass(eq=False)
class ServedModel:
    generation: int
    info: ModelInfo | None  # a sidecar has none until the controller has answered
    fingerprint: dict[str, str] = field(default_factory=dict)
    limits: Limits | None = None  # known once every worker has been up
    requests: int = 0  # that have begun on it, and can end on no other

    def is_still(self, listed: Model) -> bool:
        """Whether it is the model that a controller lists, which may be another service's. A
        fingerprint is empty until a worker has loaded."""
        ours, theirs = self.fingerprint, dict(listed.fingerprint)
        same_weights = not (ours and theirs) or ours == theirs
        return same_weights and self.info is not None and self.info.digest == listed.digest
