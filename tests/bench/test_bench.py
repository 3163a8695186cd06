"""`disagg bench`: its arithmetic on known timings, and the command against a real gateway."""

import asyncio
import json
import math
from itertools import pairwise

import numpy as np
import pytest

from disagg.bench.advice import advise
from disagg.bench.backends import GrpcBackend, Model
from disagg.bench.load import Load, Timing, Workload
from disagg.bench.summary import Targets, summarise
from disagg.v1.inference_pb2 import GenerateResponse
from tests.support.fleet import local_fleet, on_a_loop
from tests.support.service import disagg

SMALL = dict(input_tokens=9, output_tokens=2, shared_prefix=4, turn_tokens=3, temperature=0, seed=1)
MODEL = Model("echo", 1000, None)


class Echo:
    """Answers 7, 8 after a turn of the loop, and counts the calls that are open."""

    def __init__(self):
        self.prompts, self.open, self.most = [], 0, 0

    async def stream(self, prompt, **options):
        self.prompts.append(list(prompt))
        self.open += 1
        self.most = max(self.most, self.open)
        await asyncio.sleep(0.01)
        self.open -= 1
        yield GenerateResponse(token_ids=[7, 8])


@on_a_loop
async def test_conversations_share_a_prefix_and_grow_by_turn():
    client, done = Echo(), []
    await Load(GrpcBackend(client), MODEL, Workload(5, 2, None, turns=2, **SMALL)).run(done.append)
    firsts, seconds = ([p for p in client.prompts if len(p) == n] for n in (9, 14))
    assert len({tuple(p[:4]) for p in firsts}) == 1 and len({tuple(p) for p in firsts}) == 5
    assert sorted(p[:11] for p in seconds) == sorted([*p, 7, 8] for p in firsts)
    assert client.most == 2 and sum(done) == 10


@on_a_loop
async def test_arrivals_are_poisson_and_do_not_wait_for_replies():
    workload = Workload(1000, None, 5000.0, turns=1, **SMALL)
    timings, _ = await Load(GrpcBackend(Echo()), MODEL, workload).run(lambda count: None)
    gaps = np.array([b.sent - a.sent for a, b in pairwise(timings)]) * 5000
    assert (gaps.mean(), gaps.std()) == pytest.approx((1, 1), abs=0.15)


def test_goodput_counts_requests_within_both_limits():
    timings = [
        Timing(0, 1.0, 10, [1.1, 1.11, 1.14]),
        Timing(0, 1.0, 10, [1.5, 1.51]),  # a late first token
        Timing(1, 0.0, 10, [0.1, 0.2]),  # slow tokens
        Timing(0, 0.0, 10, [0.1]),
        Timing(0, 0.0, 10, [0.01], error="UNAVAILABLE: gone"),
    ]
    figures = summarise(timings, 2.0, Targets(200, 25))
    assert (figures["requests_per_s"], figures["good_requests_per_s"]) == (2, 1)
    assert (figures["output_tokens_per_s"], figures["errors"]) == (4, {"UNAVAILABLE: gone": 1})
    latency = figures["latency_ms"]
    assert latency["first_token"]["mean"] == pytest.approx(200)
    assert (latency["inter_token"]["p50"], latency["request"]["max"]) == pytest.approx((20, 510))


def test_a_reply_of_one_token_is_good_when_there_are_no_limits():
    figures = summarise([Timing(0, 0.0, 10, [0.1])], 1.0, Targets(math.inf, math.inf))
    assert figures["good_requests_per_s"] == 1


def test_advice_follows_busy_time_and_bytes():
    before = {("prefill", "a"): 5.0, ("decode", "b"): 1.0}
    after = {("prefill", "a"): 13.0, ("decode", "b"): 11.0, ("decode", "c"): 10.0}
    advice = advise(before, after | {("bytes", "b"): 1e10}, requests=100, rate=24)
    assert advice["prefill_for_each_decode"] == pytest.approx(0.5)
    assert (advice["prefill_workers"], advice["decode_workers"]) == (3, 5)
    assert advice["network_gbit_per_s"] == pytest.approx(19.2)
    assert "restarted" in advise(after, before, 100, 24)
    assert "both" in advise({}, {("decode", "b"): 1.0}, 100, 24)


@on_a_loop
async def test_the_command_against_a_gateway(checkpoint, tmp_path):
    report, plot = tmp_path / "run.json", tmp_path / "run.png"
    async with local_fleet(checkpoint("glm5_next")) as fleet:
        where = (
            "--address",
            fleet.gateway.grpc_address,
            "--http-address",
            fleet.gateway.http_address,
        )
        load = "--requests", 3, "--input-tokens", 20, "--output-tokens", 4, "--turns", 2
        flags = *where, *load, "--turn-tokens", 9, "--json", report, "--plot", plot
        done = await asyncio.to_thread(disagg, "bench", *flags)
        too_long = await asyncio.to_thread(disagg, "bench", *where, "--input-tokens", 9999)
        layout = fleet.engine("decode").runner.cache.layout
    assert done.returncode == 0, done.stderr
    assert "6 requests" in done.stdout and "prefill workers for each" in done.stdout
    figures = json.loads(report.read_text())
    # A second turn has three pages, of which the decode worker has one.
    assert figures["advice"]["transfer_bytes_each"] == 2 * layout.page_bytes + layout.slot_bytes
    assert figures["cached_tokens"] == 3 * 16
    assert figures["stage_ms"]["prefill"]["p50"] > 0 and plot.read_bytes().startswith(b"\x89PNG")
    assert too_long.returncode == 1 and "has 10127 tokens" in too_long.stderr


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--rate", "nan"], "--rate must be a positive number"),
        (["--shared-prefix", 2000], "cannot be longer"),
        (["--speedup", 2], "--speedup needs --trace"),
        (["--trace", "a.json", "--input-tokens", 5], "--input-tokens does not go with --trace"),
        (["--json", "no/such/run.json"], "a folder that exists"),
    ],
)
def test_bad_flags_are_refused_before_the_run(flags, complaint):
    done = disagg("bench", *flags)
    assert done.returncode == 1 and complaint in done.stderr
