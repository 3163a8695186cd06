"""Compiles for an H100, without one, every Triton kernel that a slice's steps would launch.

    python -m tests.support.compile_steps glm-slice ['{"quantization": "fp8"}']

Prints a JSON list of {kernel, shared_bytes, stack_bytes, after_warm_up}, one for each compiled
variant. Tensors are on the meta device, with real shapes, strides and alignments, and no data.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from disagg.cache.pools import CachePools
from disagg.engine import warmup
from disagg.engine.plan import Work
from disagg.engine.runner import Runner
from disagg.models.footprint import outline_model
from disagg.models.ranks import Ranks
from disagg_kernels import triton_common
from disagg_kernels.backends import Kernels
from tests.oracle import make_slice, quantised_models

META = torch.device("meta")
MULTIPROCESSORS = 132
PREFILLS = [(0, 1), (0, 17), (0, 300), (0, 1024), (0, 3001), (0, 8192), (100, 70), (20000, 8192)]
DECODES = [(count, cached) for count in (1, 2, 3, 7, 16, 33, 100, 256) for cached in (5, 40000)]


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


class Unjoined(Ranks):
    def sum(self, x):
        return x


class Launcher(Runner):
    def run(self, plan):
        self.launch([work._replace(draw=None) for work in plan])

    def _mark(self):
        return lambda: None  # there is no stream to wait for


def build(name, dtype="bfloat16", ranks=1, block_fp8=False, **settings):
    if name == "k3-slice":
        from tests.oracle import released

        document = released.k3(layers=4)
    else:
        document = make_slice.build_config(name, make_slice.FIELDS[name])
    if block_fp8:
        document["quantization_config"] = quantised_models.CONFIGS["block"]
    settings |= dict(ranks=Unjoined(0, ranks), kernels=Kernels(torch.device("cuda")))
    return outline_model(document, getattr(torch, dtype), **settings)


def stack_bytes(kernel):
    """What a thread spills from its registers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def serve(model, layout):
    runner = Launcher(model, CachePools(layout, 5000, 256, META, checkpoints=1))

    def work(cached, count, decoding=False):
        return Work([0] * count, cached, [0] * layout.pages_for(cached + count), 0, decoding, None)

    for shape in PREFILLS:
        runner.run([work(*shape)])
        runner.run([work(9, 1, decoding=True)] * 3 + [work(*shape), work(0, 5)])
        if layout.slot_bytes and shape[1] > 16:
            runner.run([work(*shape)._replace(save=0, save_offset=16)])
    for count, cached in DECODES:
        runner.run([work(cached, 1, decoding=True)] * count)


def main(name, settings="{}"):
    variants, warm = {}, False

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        row = dict(kernel=kernel.name, shared_bytes=kernel.metadata.shared, after_warm_up=warm)
        if kernel.hash not in variants:
            variants[kernel.hash] = row | dict(stack_bytes=stack_bytes(kernel))

    run, JITFunction.run = JITFunction.run, compile_only
    triton.runtime.driver.set_active(Driver())
    with (
        mock.patch.object(triton_common, "multiprocessors", lambda device: MULTIPROCESSORS),
        mock.patch.object(warmup, "Runner", Launcher),
    ):
        model = build(name, **json.loads(settings))
        layout = model.cache_layout(64)
        warmup.warm_up(model, layout, chunk_size=8192, max_seqs=256)
        warm = True
        serve(model, layout)
    print(json.dumps(list(variants.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
