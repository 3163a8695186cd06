"""An engine of any layout with one process a rank, as a worker runs it. Every request is given
the same tokens in every run, so that runs can be compared logit by logit."""

import atexit
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from disagg.common.layout import Layout
from disagg.common.settings import EngineConfig
from disagg.distributed import process_group
from disagg.distributed.process_group import Rendezvous
from disagg.engine.request import LogitBias, SamplingParams
from disagg.engine.runner.driver import run_worker_rank
from disagg.engine.startup import profiling
from disagg.engine.startup.builder import start_engine
from disagg.models.layers import token_split
from tests.support.engines import SMALL, poison, request

NEW_TOKENS = 10


def logprobs_of(folder, prompts, layout=Layout(), turns=1, **settings):  # noqa: B008
    """[prompts, NEW_TOKENS, vocabulary], and what the last driver says of itself. One rank that
    takes the prompts in several `turns` forms the batches of as many data-parallel groups."""
    if layout.ranks == 1:
        results = [_run_rank(folder, prompts, None, None, settings, turns)]
    else:
        context = multiprocessing.get_context("spawn")
        first = Rendezvous.first(layout, "127.0.0.1", timeout=120)
        with context.Manager() as manager, ProcessPoolExecutor(layout.ranks, context) as pool:
            finished = manager.list()
            places = (first._replace(rank=n, descriptor=None) for n in range(layout.ranks))
            calls = [pool.submit(_run_rank, folder, prompts, p, finished, settings) for p in places]
            results = [result for call in calls if (result := call.result())]
    rows = {key: row for rows, _ in results for key, row in rows.items()}
    logits = torch.tensor([rows[n, m] for n in range(len(prompts)) for m in range(NEW_TOKENS)])
    return logits.log_softmax(-1).view(len(prompts), NEW_TOKENS, -1), results[-1][1]


def _run_rank(folder, prompts, place, finished, settings, turns=1):
    if place:  # a process of its own
        atexit.register(os._exit, 0)  # as Ray ends a rank: NCCL's destructor would wait for graphs
        token_split.LEAST_TOKENS = 10
        process_group.prefers_symmetric = lambda *_: True
        profiling.warm_up = lambda *_: None  # ranks that take turns on a GPU make it slow
    config = EngineConfig(str(folder), **SMALL | dict(chunk_size=40, max_seqs=4) | settings)
    engine, _ = start_engine(config, folder, rendezvous=place)
    poison(engine.runner.cache)
    if place and not engine.group.is_driver:
        return run_worker_rank(engine.runner, engine.group)

    rows, groups = _record(engine), engine.runner.model.ranks.data
    for turn in range(turns):
        for n in range(groups.rank + turn, len(prompts), groups.size * turns):
            engine.scheduler.add(request(prompts[n], NEW_TOKENS, sampling=SamplingParams(seed=n)))
        while engine.scheduler.admitted or engine.scheduler.waiting:
            list(engine.step())
    if place:
        finished.append(place.rank)
        while len(finished) < groups.size:  # an idle group keeps in step
            list(engine.step())
        engine.driver.stop()
    facts = dict(
        graphs=bool(engine.runner.forward_pass._graphs),
        symmetric=bool(engine.runner.model.ranks.small_sum),
    )
    return {key: row.tolist() for key, row in rows.items()}, facts


def _record(engine):
    """Forces each draw's token, and keeps its logits."""
    rows, schedule, sample = {}, engine.scheduler.schedule, engine.runner.sample

    def forced(work):
        if not (draw := work.draw):
            return work
        token = 7 + 11 * draw.number + draw.sampling.seed
        bias = LogitBias(np.array([token]), np.array([1000], np.float32))
        return work._replace(draw=draw._replace(sampling=draw.sampling._replace(logit_bias=bias)))

    def forcing():
        admitted, plan = schedule()
        return admitted, {request: forced(work) for request, work in plan.items()}

    def keeping(forward, draws):
        for row, draw in enumerate(draws):
            rows[draw.sampling.seed, draw.number] = forward.output.logits[row].clone()
        return sample(forward, draws)

    engine.scheduler.schedule, engine.runner.sample = forcing, keeping
    return rows
