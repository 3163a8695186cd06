"""Times loading a checkpoint with the weights' digest and without it, in turns.

python benchmarks/digest.py FOLDER [--repeats 3]
"""

import argparse
import gc
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from unittest import mock

import torch

from disagg.engine.startup.builder import choose_device
from disagg.models.loader import load_model
from disagg.models.weights_digest import WeightsDigest
from disagg_kernels.backends import Kernels


def load_seconds(folder: Path, device: torch.device, hashed: bool) -> float:
    gc.collect()
    with nullcontext() if hashed else mock.patch.object(WeightsDigest, "add", lambda *_: None):
        began = time.perf_counter()
        load_model(folder, device, torch.bfloat16, Kernels(device))
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args, device = parser.parse_args(), choose_device("auto")
    print(f"{sum(file.stat().st_size for file in args.folder.glob('*.safetensors')) / 1e9:.1f} GB")
    load_seconds(args.folder, device, hashed=False)  # fills the page cache and the allocator's
    runs = [
        [load_seconds(args.folder, device, hashed) for hashed in (True, False)]
        for _ in range(args.repeats)
    ]
    for name, times in zip(("with", "without"), zip(*runs, strict=True), strict=True):
        print(f"{name} the digest: {median(times):.2f} s ({', '.join(f'{t:.2f}' for t in times)})")


if __name__ == "__main__":
    main()
