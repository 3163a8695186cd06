"""Detects AMD's AITER, and records the version that the adapters target."""

import importlib.util
from functools import cache
from pathlib import Path

from disagg_kernels.targets import Target

COMMIT = "e4048607a535ace3a2b51ded31b1c8c2d45c0879"  # v0.1.20 and 46 commits
ARCHITECTURES = "gfx942", "gfx950"
HOW_TO_INSTALL = (
    f"To install AITER on ROCm, clone https://github.com/ROCm/aiter recursively at {COMMIT[:8]} "
    "and run `python3 setup.py develop` in it (PyPI's `aiter` is another project)"
)


def obstacle(target: Target) -> str | None:
    if not target.rocm:
        return f"it needs ROCm and an AMD GPU, not {target.name}"
    if target.name not in ARCHITECTURES:
        return f"it needs {' or '.join(ARCHITECTURES)}, not {target.name}"
    return _import_failure() if location() else "AITER is not installed"


def location() -> Path | None:
    """The package's folder, found without importing it, which can start a build."""
    spec = importlib.util.find_spec("aiter")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and (folder / "ops/triton").is_dir() else None


@cache
def _import_failure() -> str | None:
    try:
        importlib.import_module("aiter")
    except Exception as error:  # it compiles as it is imported
        return f"AITER cannot be imported: {' '.join(str(error).split())[:200]}"
    return None
