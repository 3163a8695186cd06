"""Compiles with NVRTC, without a GPU, every CUDA program that an H100 worker would launch.

    python -m tests.support.compile_cuda

Prints a JSON list with a row for each program. They are found by running the self-check's probes
on meta tensors, for the survey's layers and the slices', so a new program needs no entry here.
"""

import json
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from disagg_kernels import cuda_program, nvrtc, triton_common
from disagg_kernels.backends import Kernels
from disagg_kernels.checks import probe, sizes_of
from disagg_kernels.checks.survey import survey
from tests.support.compile_steps import build
from tests.support.compiling import META, MULTIPROCESSORS, resource_usage
from tests.support.targets import pretending

CUDA = torch.device("cuda")
SLICES = [
    ("glm-slice", {}),
    ("glm-slice", dict(quantization="fp8", kv_cache_dtype="fp8")),
    ("kimi-slice", dict(block_fp8=True, kv_cache_dtype="fp8_ds_mla")),
    ("k3-slice", dict(ranks=16)),
]


def hopper_bindings():
    kernels = Kernels(CUDA)
    for op, traits in survey(CUDA, torch.bfloat16):
        kernels.bind(op, **traits)
    bindings = kernels.take_bindings()
    for name, settings in SLICES:
        bindings += build(name, backend="auto", **settings).kernels.take_bindings()
    return [binding for binding in bindings if binding.choice.backend == "hopper"]


def launched_programs():
    programs = {}

    def note(program, device):
        programs[program] = None
        return lambda grid, arguments: None

    with (
        pretending("sm_90"),
        mock.patch.object(JITFunction, "run"),
        mock.patch.object(cuda_program, "_loaded", note),
        mock.patch.object(cuda_program, "_encoded", cuda_program.TensorMap),
        mock.patch.object(cuda_program, "_resident_clusters", lambda program, device: 1),
        mock.patch.object(triton_common, "multiprocessors", lambda device: MULTIPROCESSORS),
    ):
        for binding in hopper_bindings():
            for tokens in sizes_of(binding):
                probe(binding, "hopper", META, 64, tokens)
    return list(programs)


def compiled(program):
    """As a worker loads it, short of handing the binary to the driver."""
    with mock.patch.object(nvrtc, "CudaKernel", lambda source, *_: source):
        source = cuda_program._loaded(program, CUDA)
    usage = resource_usage(nvrtc.cached_cubin(source, "sm_90a"))
    return dict(
        kernel=program.name,
        sources=program.sources,
        constants=dict(program.constants),
        threads=program.threads,
        registers=usage["REG"],
        shared_bytes=program.shared_bytes,
        stack_bytes=usage["STACK"],
    )


if __name__ == "__main__":
    print(json.dumps(list(map(compiled, launched_programs()))))
