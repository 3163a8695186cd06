"""Compiles for a GPU, without one, every Triton kernel that a slice's steps would launch.

    python -m tests.support.compile_steps glm-slice ['{"quantization": "fp8"}' [gfx942]]

Prints a JSON list with a row for each compiled variant, and the stage that first needed it.
Tensors are on the meta device, with real shapes, strides and alignments, and no data.
"""

import json
import sys
from unittest import mock

import torch

from disagg.distributed.tensor_parallel import Ranks
from disagg.engine.plan import Draw, Work
from disagg.engine.request import SamplingParams
from disagg.engine.runner.model_runner import ModelRunner
from disagg.engine.sampling.sampler import Samples
from disagg.engine.startup import warmup
from disagg.kv_cache.pools import CachePools
from disagg.models.footprint import outline_model
from disagg_kernels.backends import Kernels
from tests.oracle import make_slice, quantized_models
from tests.support.compiling import META, compile_probes, compiling

PREFILLS = [(0, 1), (0, 17), (0, 300), (0, 1024), (0, 3001), (0, 8192), (100, 70), (20000, 8192)]
DECODES = [(count, cached) for count in (1, 2, 3, 7, 16, 33, 100, 256) for cached in (5, 40000)]


class Unjoined(Ranks):
    def sum(self, x):
        return x

    def gather_columns(self, x):
        return torch.cat([x] * self.size, -1)

    def all_gather(self, x):
        return torch.cat([x] * self.size)

    def reduce_scatter(self, x):
        return x[: len(x) // self.size]

    def all_to_all(self, x, sent, received):
        return x.new_empty(sum(received), *x.shape[1:])

    def broadcast(self, x, source):
        return x


class Launcher(ModelRunner):
    def run(self, plan):
        with mock.patch.object(Samples, "to_host"):  # a meta tensor cannot be read
            self.launch([work._replace(scoring=None) for work in plan])


def build(name, dtype="bfloat16", ranks=1, block_fp8=False, backend="triton", **settings):
    if name == "k3-slice":
        from tests.oracle import released

        document = released.k3(layers=4)
    else:
        document = make_slice.build_config(name, make_slice.FIELDS[name])
    if block_fp8:
        document["quantization_config"] = quantized_models.CONFIGS["block"]
    settings |= dict(ranks=Unjoined(0, ranks), kernels=Kernels(torch.device("cuda"), backend))
    return outline_model(document, getattr(torch, dtype), **settings)


def serve(model, layout):
    runner = Launcher(model, CachePools(layout, 5000, 256, META, snapshots=1))

    def work(cached, count, decoding=False, mask=None):
        draw = Draw(SamplingParams(temperature=1.0), 0, logprobs=None, history=None, mask=mask)
        return Work([0] * count, cached, [0] * layout.pages_for(cached + count), 0, decoding, draw)

    for shape in PREFILLS:
        runner.run([work(*shape)])
        runner.run([work(9, 1, decoding=True)] * 3 + [work(*shape), work(0, 5)])
        if layout.slot_bytes and shape[1] > 16:
            runner.run([work(*shape)._replace(save=0, save_offset=16)])
    for count, cached in DECODES:
        for mask in (None, b"\1"):
            runner.run([work(cached, 1, decoding=True, mask=mask)] * count)


def main(name, settings="{}", target="sm_90"):
    with compiling(target) as variants, mock.patch.object(warmup, "ModelRunner", Launcher):
        model = build(name, **json.loads(settings))
        layout, stages = model.cache_layout(64), {}

        def note(stage):
            stages.update({key: stage for key in variants if key not in stages})

        warmup.warm_up(model, layout, chunk_size=8192, max_seqs=256)
        note("warm-up")
        serve(model, layout)
        note("serving")
        compile_probes(model.kernels)
        note("self-check")
    print(json.dumps([row | dict(stage=stages[key]) for key, row in variants.items()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
