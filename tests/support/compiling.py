"""Turns every Triton launch into a compilation for a GPU that is not there."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
import triton
from triton.runtime.jit import JITFunction

from disagg_kernels import triton_common
from disagg_kernels.checks import copy, probe, sizes_of
from tests.support.targets import pretending

META, MULTIPROCESSORS = torch.device("meta"), 132


@contextmanager
def compiling(name):
    """Gives a dict, which gains a row for each new variant. Enter it before any kernel's module is
    imported."""
    variants, run = {}, JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in variants:
            variants[kernel.hash] = dict(
                kernel=kernel.name,
                shared_bytes=kernel.metadata.shared,
                tensor_memory_columns=getattr(kernel.metadata, "tmem_size", None) or 0,
                threads=kernel.metadata.num_warps * kernel.metadata.target.warp_size,
                stack_bytes=resource_usage(kernel.asm["cubin"])["STACK"]
                if name == "sm_90"
                else None,
            )

    with (
        pretending(name),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(triton_common, "multiprocessors", lambda device: MULTIPROCESSORS),
    ):
        yield variants


def compile_probes(kernels):
    """What the self-check launches."""
    for binding in kernels.take_bindings():
        for tokens in sizes_of(binding):
            probe(binding, binding.choice.backend, META, 64, tokens)
    copy.copied(META)


def resource_usage(cubin):
    """REG is a thread's registers, and STACK the bytes that it spills from them."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    return {name: int(re.search(rf"{name}:(\d+)", usage.decode())[1]) for name in ("REG", "STACK")}
