"""The flags of `--dry-run`. They describe a cluster and its requests, and start nothing."""

import math
from dataclasses import dataclass

from disagg.common.errors import ConfigError
from disagg.common.settings_base import flag

MOST_GPUS = 1024
_MOST = dict(gpus=MOST_GPUS, gpus_per_node=72, request_tokens=1 << 30, reply_tokens=1 << 30)


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """None is a flag that was not given."""

    gpus: int | None = None
    gpu_type: str | None = None
    gpu_memory: float | None = None  # GiB
    gpus_per_node: int | None = None
    network_gbit: float | None = None
    request_tokens: int | None = None
    cached_tokens: int | None = None
    reply_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None or isinstance(value, str) or (name, value) == ("cached_tokens", 0):
                continue
            if not 0 < value < math.inf:
                raise ConfigError(f"{flag(name)} must be a positive number, not {value}")
            if value > _MOST.get(name, math.inf):
                raise ConfigError(f"{flag(name)} must be at most {_MOST[name]:,}, not {value:,}")

    def given(self) -> list[str]:
        return [flag(name) for name, value in vars(self).items() if value is not None]
