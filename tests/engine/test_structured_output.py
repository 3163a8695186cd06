"""Grammar bitmasks, on every way that a request can take through an engine."""

import itertools
import json
import re
import threading
from types import SimpleNamespace

import pytest
import torch
from llguidance import LLMatcher

from disagg.engine.request import Failed, SamplingParams
from disagg.engine.runner import piecewise_graphs
from disagg.engine.runner.model_runner import StepOutput
from disagg.engine.sampling import bitmasks
from disagg.engine.sampling.grammar import GrammarState
from disagg.worker.grammars import Grammars
from tests.oracle.tiny_models import prompt
from tests.support.engines import (
    SMALL,
    ids,
    make_engine,
    request,
    run,
    set_overlap,
)
from tests.support.graphs import emulate_graphs
from tests.support.tokenizer import END, with_end_token

PATTERN = r"([a-f]{2}-[0-9]{3};){3,5}"


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return with_end_token(checkpoint, tmp_path_factory.mktemp("ending"), "kimi_linear")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("emulated graphs", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """A graph has sampled before the bitmasks are known."""
    if request.param == "emulated graphs":
        emulate_graphs(monkeypatch)
        monkeypatch.setattr(piecewise_graphs, "SIZES", (16,))
        monkeypatch.setitem(SMALL, "max_seqs", 4)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def constrained(folder, length, grammar=None):
    grammar_state = Grammars.read(folder, 288).compile(
        grammar or LLMatcher.grammar_from_regex(PATTERN), []
    )
    sampling = SamplingParams(temperature=1, top_p=0.9, seed=length, repetition_penalty=1.2)
    return request(
        prompt(length), 40, sampling=sampling, stop_tokens={END}, grammar_state=grammar_state
    )


def outputs(folder, device, overlap, **settings):
    engine = make_engine(folder, device=device.type, **settings)
    set_overlap(engine, overlap)
    requests = [request(prompt(12), 30), *(constrained(folder, n) for n in (20, 9, 30))]
    return [ids(tokens) for tokens in run(engine, requests)], engine.scheduler.preemptions


@pytest.mark.parametrize("share", [0, 1e3], ids=["late", "in time"])
def test_output_obeys_its_grammar_however_it_is_scheduled(folder, device, share, monkeypatch):
    expected, _ = outputs(folder, device, overlap=False)
    for *text, end in expected[1:]:
        assert re.fullmatch(PATTERN, bytes(text).decode()) and end == END
    (alone,) = run(make_engine(folder, device=device.type), [request(prompt(12), 30)])
    assert expected[0] == ids(alone)
    monkeypatch.setattr(bitmasks, "WAIT_SHARE", dict(cpu=share, cuda=share))
    cramped, preemptions = outputs(folder, device, overlap=True, cache_tokens=112)
    assert cramped == expected and preemptions


@pytest.mark.parametrize(
    ("beside_plain", "idle", "longest"),
    [(True, 9, 4), (True, 3.5, 2), (True, 1, 0.4), (False, 1, 4)],
)
def test_a_busy_host_waits_less_for_masks(folder, monkeypatch, beside_plain, idle, longest):
    waits, masks = [], bitmasks.Bitmasks(torch.device("cuda"))
    monkeypatch.setattr(bitmasks, "wait", lambda _, seconds: waits.append(seconds))
    requests = [constrained(folder, 9), *[request(prompt(12), 10)] * beside_plain]
    requests[0].pending, masks.step_seconds, masks.idle_seconds = 1, 10, idle
    masks.draws(dict.fromkeys(requests, SimpleNamespace(draw=None)))
    assert waits == [pytest.approx(longest)]


def test_waiting_for_the_device_counts_as_time_to_spare(folder, monkeypatch):
    engine, read, clock = make_engine(folder), StepOutput.read, SimpleNamespace(now=0)

    def slow_read(output):
        clock.now += 7
        return read(output)

    stopped = SimpleNamespace(perf_counter=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr("disagg.engine.engine.time", stopped)
    monkeypatch.setattr(StepOutput, "read", slow_read)
    run(engine, [request(prompt(12), 1)])
    assert engine.bitmasks.idle_seconds == 7


@pytest.mark.parametrize("overlap", [False, True])
def test_others_go_on_while_a_costly_mask_is_computed(folder, device, overlap):
    engine, release = make_engine(folder, device=device.type), threading.Event()
    set_overlap(engine, overlap)
    slow, other = constrained(folder, 9), request(prompt(12), 10)
    advance = slow.grammar_state.advance
    slow.grammar_state.advance = lambda tokens: release.wait(60) and advance(tokens)
    for each in (slow, other):
        engine.scheduler.add(each)
    while list(engine.step()):
        pass
    assert (slow.output_length, other.output_length) == (1, 10)
    woken = threading.Event()
    engine.bitmasks.wake = woken.set
    release.set()
    assert woken.wait(60)
    while slow in engine.scheduler.admitted:
        list(engine.step())
    assert re.fullmatch(PATTERN, bytes(slow.tokens[9:-1]).decode())


@pytest.mark.parametrize("mode", ["plain", "overlap", "drafts"])
def test_late_draws_give_the_tokens_of_timely_ones(drafting, device, mode):
    """Every other mask is late, and one request is removed while its sampling is deferred."""
    folder, replies = drafting("glm5_next"), []
    settings = dict(device=device.type, speculative_tokens=2 * (mode == "drafts"))
    sampling = SamplingParams(temperature=1, seed=3, frequency_penalty=1)
    for tardy in (False, True):
        engine, gate = make_engine(folder, **settings), threading.Event()
        set_overlap(engine, mode == "overlap")
        kept, dropped = (
            request(prompt(n), 12, sampling=sampling, grammar_state=GrammarState(OddThenEven(gate)))
            for n in (20, 9)
        )
        other, steps, late = request(prompt(12), 30), itertools.count(), set()
        for each in (kept, other, dropped):
            engine.scheduler.add(each)
        while engine.scheduler.admitted or engine.scheduler.waiting:
            gate.clear() if tardy and next(steps) % 3 else gate.set()
            list(engine.step())
            late.update(engine.bitmasks.deferred)
            if dropped in engine.bitmasks.deferred:
                engine.scheduler.remove(dropped)
        gate.set()
        assert not tardy or late == {kept, dropped}
        assert [token % 2 for token in kept.tokens[20:]] == [1, 0] * 6
        replies.append((kept.tokens, other.tokens))
    assert replies[0] == replies[1]


class OddThenEven:
    """Stands in for a matcher. Its masks for even tokens wait at the gate."""

    def __init__(self, gate):
        self._gate, self._length = gate, 0

    def consume_tokens(self, tokens):
        self._length += len(tokens)

    def compute_bitmask(self):
        return (b"\x55" if self._length % 2 and self._gate.wait(60) else b"\xaa") * 32

    def is_error(self):
        return False


@pytest.mark.parametrize("overlap", [False, True])
def test_a_grammar_that_fails_midway_fails_its_request_alone(folder, device, overlap):
    """After "ab" it needs more parser items than the library allows."""
    rules = "".join(f'\nr{n}: "x" "{n}"' for n in range(3000))
    lark = f"start: /[aA]/ /[bB]/ /[cC]/ ({'|'.join(f'r{n}' for n in range(3000))}){rules}"
    engine = make_engine(folder, device=device.type)
    set_overlap(engine, overlap)
    doomed = constrained(folder, 9, json.dumps({"grammars": [{"lark_grammar": lark}]}))
    (*tokens, failure), other = run(engine, [doomed, request(prompt(12), 10)])
    assert isinstance(failure, Failed) and "cannot be held" in failure.reason
    assert b"abc".startswith(bytes(ids(tokens)).lower()) and tokens and len(other) == 10


def test_penalties_count_only_the_token_that_the_grammar_allowed(checkpoint, device):
    (gate := threading.Event()).set()
    sampling, replies = SamplingParams(presence_penalty=9), []
    for eager in (True, False):
        engine = make_engine(checkpoint("llama"), device=device.type, enforce_eager=eager)
        state = GrammarState(OddThenEven(gate))
        replies += run(engine, [request(prompt(9), 40, sampling=sampling, grammar_state=state)])
    assert ids(replies[0]) == ids(replies[1])
