"""The settings of the fleet that `disagg verify` starts."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from disagg.common.settings import ROLES, ServeConfig
from disagg.engine.startup.memory_plan import MemoryPlan

# A model with a context this short gets a smaller chunk, so that a prompt can span two.
SHORT_CONTEXT = 8192
# The reference takes a prompt whole, and its attention's memory grows with the square of that.
GPU_CHUNK = 4096


def fleet_settings(config: ServeConfig, document: Mapping[str, Any]) -> ServeConfig:
    """The chunk size, unless it is given; and one worker, if two would not fit the only GPU."""
    gpus = torch.cuda.device_count() if config.device != "cpu" and torch.cuda.is_available() else 0
    positions = (document.get("text_config") or document).get("max_position_embeddings", math.inf)
    chunk = max(1, positions // 16) if positions <= SHORT_CONTEXT else GPU_CHUNK if gpus else None
    config = replace(config, chunk_size=config.chunk_size or chunk)
    if gpus == 1 and not config.ray_address and all(config.ranks(role) == 1 for role in ROLES):
        half = torch.cuda.get_device_properties(0).total_memory // 2
        if MemoryPlan(document, config, config.chunk_size or 1, memory_bytes=half).obstacle:
            return replace(config, prefill=0)
    return config
