"""Holds a fleet's log-probabilities, and each layer, to limits that transformers sets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from disagg.common.errors import ConfigError
from disagg.common.settings import EngineConfig
from disagg.verify.check import Check
from disagg.verify.layers import Layers
from disagg.verify.reference import Reference
from disagg.verify.reference_weights import Files
from disagg.verify.rounding import Rounding
from disagg.verify.runs import TOLERANCE, Run
from disagg_kernels.backends import BackendError

# Where anything is rounded, the mean error may be this many times that of transformers.
FACTOR = 1.5


def check_model(
    folder: Path, config: EngineConfig, runs: list[Run], device: str, dtype: str
) -> list[Check]:
    """The whole model, as workers with this config, device and dtype ran it; then its layers."""
    files, precision = Files(folder), getattr(torch, dtype)
    weights = bool(config.quantization) and not files.scheme.targets
    in_fp8 = weights or any(not found.four_bit for found in files.scheme.targets)
    inputs = in_fp8 and (device == "cuda" or config.kernels == "triton") and dtype != "float32"
    rounding = Rounding(weights, inputs, config.kv_cache_dtype != "auto")
    here = torch.device(device if torch.cuda.is_available() else "cpu")
    reference = Reference(files, [run.sequence for run in runs], here, precision, rounding)
    try:
        layers = Layers(files, config, runs, here, precision)
        for trace in reference.layers():
            assert trace
            layers.compare(trace)
    except BackendError as error:
        raise ConfigError(str(error)) from None
    except torch.OutOfMemoryError:
        raise ConfigError("a layer of the reference does not fit: lower --chunk-size") from None
    return [*_whole_model(reference, [runs], dtype, rounding), layers.verdict()]


def check_groups(
    folder: Path, groups: list[list[Run]], device: str, dtype: str, rounding: Rounding
) -> list[Check]:
    """The whole model alone, with a check for each group of runs."""
    sequences = [run.sequence for group in groups for run in group]
    where = torch.device(device), getattr(torch, dtype)
    reference = Reference(Files(folder), sequences, *where, rounding)
    for _ in reference.layers(traced=False):
        pass
    return _whole_model(reference, groups, dtype, rounding)


def _whole_model(
    reference: Reference, groups: Sequence[list[Run]], dtype: str, rounding: Rounding
) -> list[Check]:
    runs = [run for group in groups for run in group]
    ends = np.cumsum([sum(len(run.tokens) for run in group) for group in groups])[:-1]
    exact, *alike = reference.logprobs([run.top_ids for run in runs])
    ours = np.split(np.abs(np.concatenate([run.top_logprobs for run in runs]) - exact), ends)
    if not alike:
        return [Check("against transformers, largest error", e.max(), TOLERANCE) for e in ours]
    rounded = " and ".join(name for name, on in rounding._asdict().items() if on)
    how = f"{dtype}, with fp8 {rounded}" if rounded else dtype
    name = "against fp32 transformers, mean error (transformers in {}: {:.3g})"
    return [
        Check(name.format(how, their.mean()), our.mean(), max(FACTOR * their.mean(), TOLERANCE))
        for our, their in zip(ours, np.split(np.abs(alike[0] - exact), ends), strict=True)
    ]
