"""What `disagg verify` does, with an engine in the test's own process for its fleet."""

import numpy as np
import torch

from disagg.common.settings import EngineConfig
from disagg.verify.oracle import check_model
from disagg.verify.reference_weights import Files, widened
from disagg.verify.runs import ALTERNATIVES, Run
from tests.oracle.tiny_models import prompt
from tests.support.engines import SMALL, ids, make_engine, request, run

CHUNKS = dict(chunk_size=72)  # of enough tokens for a product to round its inputs


def runs_of(engine, lengths=(85, 19, 1), new=12):
    prompts = [prompt(length) for length in lengths]
    replies = run(engine, [request(p, new, logprobs=ALTERNATIVES) for p in prompts])
    return [
        Run(p, ids(r), np.array([t.top_ids for t in r]), np.array([t.top_logprobs for t in r]), 0)
        for p, r in zip(prompts, replies, strict=True)
    ]


def verify(folder, runs=None, **settings):
    """The checks of the whole model, and of its layers."""
    runs = runs or runs_of(make_engine(folder, **CHUNKS | settings))
    config = EngineConfig(str(folder), **SMALL | CHUNKS | settings)
    return check_model(folder, config, runs, config.device, settings.get("dtype", "float32"))


def dequantized_tensors(folder):
    """Every tensor as the reference reads it."""
    return {name: widened(x) for name, x in Files(folder).read("", torch.device("cpu")).items()}
