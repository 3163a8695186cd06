"""Compiles for a GPU, without one, every Triton kernel, as the survey's layers would launch it.

    python -m tests.support.compile_survey gfx942 [DTYPE[:OPERATION,...] ...]

Prints JSON: a row for each compiled variant, and the modules that were loaded.
"""

import json
import sys

import torch

from disagg_kernels.backends import Kernels
from disagg_kernels.checks.survey import survey
from disagg_kernels.packing import record_bytes
from tests.support.compiling import META, compile_probes, compiling

CUDA = torch.device("cuda")


def launch_for_other_backends(target, dtype):
    """The kernels that only the Hopper, cuDNN and AITER forms use."""
    from disagg_kernels.attention.triton_flash import Partial
    from disagg_kernels.mla.triton_ragged import ragged_rows
    from disagg_kernels.mla.triton_unpack import unpack_sequence
    from disagg_kernels.moe.triton_experts import mix_rows

    q = torch.empty(64, 16, 128, dtype=dtype, device=META)
    for first in (True, False):
        Partial(q, 128, 1.0).fold(slice(0, 64), q, q.new_empty(16, 64, dtype=torch.float32), first)
    integers = q.new_empty(8, 32, dtype=torch.int32)
    ragged_rows(integers, integers[:, 0].clone(), integers[:, 0].clone(), 64)
    if target == "sm_90":
        cache = q.new_empty(8, 64, record_bytes(512, 64), dtype=torch.uint8)
        unpack_sequence(cache, 512, integers[0], 100, q.new_empty(512, 576))
        mix_rows(q.flatten(1), integers, integers.float(), None)


def is_repeat(op, traits, dtype):
    """Whether the survey's other layers compile the same code, which saves minutes in all."""
    encoding = getattr(traits.get("weights", [None])[0], "encoding", None)
    if encoding in ("nvfp4", "int4"):  # one tile serves linears and experts, and ends in any dtype
        return op.name != "quantised_linear" or dtype != "bfloat16"
    return op.name == "quantised_mlp"


def main(name, *wanted):
    with compiling(name) as variants:
        # The Hopper forms are not Triton's. Elsewhere, the choice is a worker's.
        kernels = Kernels(CUDA, "triton" if name == "sm_90" else "auto")
        for entry in wanted or ["bfloat16"]:
            dtype, _, operations = entry.partition(":")
            for op, traits in survey(CUDA, getattr(torch, dtype)):
                is_wanted = not operations or op.name in operations.split(",")
                if is_wanted and "triton" in op.backends and not is_repeat(op, traits, dtype):
                    kernels.bind(op, **traits)
        compile_probes(kernels)
        launch_for_other_backends(name, torch.bfloat16)
    modules = [module for module in sys.modules if module.startswith("disagg_kernels.")]
    print(json.dumps(dict(variants=list(variants.values()), modules=modules)))


if __name__ == "__main__":
    main(*sys.argv[1:])
