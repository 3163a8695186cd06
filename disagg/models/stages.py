"""Pipeline parallelism: which of a model's layers each stage holds."""

from collections.abc import Sequence

from disagg.common.errors import ConfigError


def stage_layers(may_start: Sequence[bool], stages: int) -> list[range]:
    """Nearly equal runs of layers. A stage cannot start at a layer that reuses the indexer of the
    one before. Earlier stages get any extra layer, since the last also has the head."""
    starts = [layer for layer, allowed in enumerate(may_start) if layer and allowed]
    if len(starts) < stages - 1:
        raise ConfigError(
            f"--pipeline-parallel {stages}: this model's {len(may_start)} layers make at most "
            f"{len(starts) + 1} stages"
        )
    runs, first = [], 0
    for later in range(stages - 1, 0, -1):
        ideal = first + (len(may_start) - first) / (later + 1)
        allowed = [layer for layer in starts[: len(starts) - later + 1] if layer > first]
        end = min(reversed(allowed), key=lambda layer: abs(layer - ideal))
        runs.append(range(first, first := end))
    return [*runs, range(first, len(may_start))]
