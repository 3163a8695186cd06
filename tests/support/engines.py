"""Engines in the test's own process, with NaN wherever they have not written."""

from itertools import chain
from types import SimpleNamespace

import pytest

from disagg.common.settings import EngineConfig
from disagg.engine.request import Failed, Request, Sampled
from disagg.engine.startup.builder import start_engine
from tests.support.tensors import poisoned

SMALL = dict(device="cpu", page_size=16, cache_tokens=2048, max_seqs=16)


def poison(cache):
    for tensor in cache.tensors:
        poisoned(tensor)
    if cache.device_buffer:
        poisoned(cache.device_buffer.rows)


def make_engine(folder, **settings):
    engine, _ = start_engine(EngineConfig(str(folder), **SMALL | settings), folder)
    poison(engine.runner.cache)
    if length := engine._drafting.length:  # `auto` must not go by this machine's load
        record = length.record_step
        length.record_step = lambda batch, drafts, seconds: record(batch, drafts, 1 + drafts / 5)
    return engine


def keep_device_busy(engine):
    """No step has finished until it is waited for, as on a GPU that the host is ahead of."""
    mark = engine.runner.mark
    engine.runner.mark = lambda: SimpleNamespace(
        query=lambda: False, synchronize=mark().synchronize
    )


def set_overlap(engine, overlap):
    """With overlap, each step is also launched before the last is read."""
    engine.overlap = overlap
    if overlap:
        keep_device_busy(engine)


def before_forward(runner, hook):
    """Calls hook(plan) before each forward pass."""
    forward = runner.forward
    runner.forward = lambda plan, *rest, **named: (hook(plan), forward(plan, *rest, **named))[1]


def after_read(runner, change):
    """Each step's tokens become change(plan, tokens)."""
    sample = runner.sample

    def changed(forward, draws):
        output = sample(forward, draws)
        return SimpleNamespace(
            finished=output.finished,
            deferred_logits=output.deferred_logits,
            read=lambda: change(forward.plan, output.read()),
        )

    runner.sample = changed


def request(prompt, max_tokens=6, **fields):
    return Request(list(prompt), len(prompt), max_tokens, **{"logprobs": 5} | fields)


def run(engine, requests, stagger=0):
    """Each request's tokens (or its failure). One more arrives every `stagger` steps."""
    outputs, arriving, steps = {r: [] for r in requests}, list(requests), 0
    while arriving or engine.scheduler.admitted or engine.scheduler.waiting:
        while arriving and steps >= stagger * (len(requests) - len(arriving)):
            engine.scheduler.add(arriving.pop(0))
        for events in engine.step():
            for owner, event in events:
                if isinstance(event, Sampled | Failed):
                    outputs[owner].append(event.token if isinstance(event, Sampled) else event)
        steps += 1
    assert engine.scheduler.pages.in_use == engine.scheduler.slots.in_use == 0
    return list(outputs.values())


def ids(tokens):
    return [token.id for token in tokens]


def assert_same(replies, expected):
    assert list(map(ids, replies)) == list(map(ids, expected))
    for ours, theirs in zip(chain(*replies), chain(*expected), strict=True):
        assert ours.top_logprobs == pytest.approx(theirs.top_logprobs, abs=1e-3)


def count(engine, series, **labels):
    return engine.metrics.registry.get_sample_value(f"disagg_{series}", labels)


def empty_the_device(engine):
    """Evicts every cached page and snapshot of an idle engine, as other requests would."""
    for pool in engine.scheduler.prefixes.tiers.device:
        pool.reclaim(pool.capacity)
        engine.settle()
        pool.release(pool.take(pool.capacity))
