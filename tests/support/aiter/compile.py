"""Compiles AITER's Triton kernels as the adapters call them, without a GPU.

    python -m tests.support.aiter.compile gfx942 CHECKOUT/aiter

Its wrappers read some tensors, so these are on the CPU. No kernel runs.
"""

import json
import sys
from pathlib import Path

import torch

from disagg_kernels.backends import Kernels
from disagg_kernels.checks import probe
from disagg_kernels.checks.survey import survey
from tests.support.aiter import aiter_on
from tests.support.compiling import compiling

CUDA, CPU = torch.device("cuda"), torch.device("cpu")
IN_TRITON = "sparse_mla", "rope_cache_write", "index_select", "kda_prefill"


def main(target, source):
    with compiling(target) as variants, aiter_on(target, Path(source)):
        kernels = Kernels(CUDA, "aiter")
        for op, traits in survey(CUDA, torch.bfloat16):
            kernels.bind(op, **traits)
        for binding in kernels.take_bindings():
            if binding.op.name in IN_TRITON and binding.choice.backend == "aiter":
                probe(binding, "aiter", CPU, 64, 40)
    print(json.dumps(list(variants.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
