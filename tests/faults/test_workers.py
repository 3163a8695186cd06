"""Signals to the processes of one real fleet. With one worker of each role, nothing hides a
restart. How soon each fault is noticed is measured by benchmarks/chaos.py."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from disagg.client import RequestError
from disagg.launcher.local_secret import own_secret
from tests.oracle.tiny_models import prompt
from tests.support.faults import CASES, DEADLY, HOLDS_THE_GIL, rigged
from tests.support.service import alive, wait_for

pytestmark = pytest.mark.faults

SLOTS = 4  # fewer than the cases, so that some are always queued


@pytest.fixture(scope="module")
def shared(checkpoint, tmp_path_factory):
    flags = "--max-seqs", SLOTS, "--step-timeout-seconds", 30
    with rigged(checkpoint("glm5_next"), tmp_path_factory.mktemp("faults"), *flags) as rig:
        yield rig
    assert not own_secret(rig.service.http_address)


@pytest.fixture
def rig(shared):
    """Afterwards the fleet must be whole and empty, and hand a cache over again."""
    yield shared
    shared.service.wait_until_idle()
    assert shared.service.get("ready")[0] == 200
    assert shared.check().transferred_tokens


def restarts(rig):
    return rig.service.metric("disagg_worker_restarts_total")


def controller(rig):
    return rig.service.status()["controller"]["pid"]


@pytest.mark.parametrize(
    ("stage", "victim"),
    [
        ("prefill", "prefill-0"),
        ("prefill", "decode-0"),
        ("transfer", "prefill-0"),
        ("transfer", "decode-0"),
        ("decode", "decode-0"),
    ],
)
@pytest.mark.parametrize("sent", ["SIGKILL", "SIGSTOP"])
def test_streams_outlive_a_worker(rig, stage, victim, sent):
    process, before = psutil.Process(rig.pids()[victim]), restarts(rig)
    with rig.holding(stage) as reached:
        finish = rig.start_cases()
        reached()
        rig.wait_until_open("decode")
        if stage != "decode":
            rig.wait_until_open("prefill", SLOTS)
        process.send_signal(getattr(signal, sent))
        if victim == "decode-0":
            wait_for(lambda: rig.service.get("ready")[0] == 503)
    usages = finish()
    assert [usage.migrations for usage in usages] == [victim == "decode-0"] * len(CASES)
    if victim == "prefill-0":
        assert sum(not usage.transferred_tokens for usage in usages) >= SLOTS
    wait_for(lambda: not alive([process]) and restarts(rig) == before + 1)


def test_a_stream_outlives_the_loss_of_every_worker(rig):
    options, before = dict(prompt=prompt(30), seed=1, temperature=0.8, max_tokens=60), restarts(rig)
    client = rig.service.client
    expected = client.generate(**options).token_ids
    with rig.holding("decode") as reached:
        stream = client.stream(**options)
        responses = [next(stream), next(stream)]
        reached()
        for pid in rig.pids().values():
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: rig.service.get("ready")[0] == 503)
    responses += stream
    assert [token for response in responses for token in response.token_ids] == expected
    assert responses[-1].finish.usage.migrations == 1
    rig.service.wait_until_idle()
    assert client.generate(prompt(30), max_tokens=2).usage.transferred_tokens == 30
    assert restarts(rig) == before + 2


def test_the_controller_needs_the_secret(rig):
    with grpc.insecure_channel(rig.service.status()["controller"]["address"]) as channel:
        for method in ("Watch", "Scale", "Restart"):
            call = channel.unary_stream(f"/disagg.v1.Controller/{method}")(b"")
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_long_step_is_not_a_freeze_though_it_holds_the_gil(rig):
    before = rig.pids()
    usage = rig.service.client.generate(HOLDS_THE_GIL, max_tokens=2).usage
    assert (usage.transferred_tokens, usage.migrations, rig.pids()) == (1, 0, before)


def test_a_step_that_never_ends_is_a_hang(rig):
    before = restarts(rig)
    with rig.holding("decode"):
        finish = rig.start_cases()
        wait_for(lambda: restarts(rig) == before + 1)
    assert all(usage.migrations for usage in finish())
    assert "decode-0 has hung for 30 s" in rig.service.output()


def test_a_deadly_request_is_failed_and_its_victims_back_off(rig):
    logged = len(rig.service.output())
    with rig.traffic(2), pytest.raises(RequestError, match="lost 4 workers in a row") as raised:
        rig.service.client.generate(DEADLY, max_tokens=2)
    assert raised.value.code == grpc.StatusCode.UNAVAILABLE
    rig.service.wait_until_idle()
    delays = re.findall(r"starting decode-0 again in (\S+) s", rig.service.output()[logged:])
    assert len(delays) == 4 and float(delays[-1]) > float(delays[0])


@pytest.mark.parametrize("sent", ["SIGKILL", "SIGSTOP"])
def test_the_controller_comes_back_and_adopts_the_same_workers(rig, sent):
    workers, old = rig.pids(), controller(rig)
    with rig.traffic() as usages:
        os.kill(old, getattr(signal, sent))
        wait_for(lambda: controller(rig) != old)
    assert rig.pids() == workers
    assert all(usage.transferred_tokens and not usage.migrations for usage in usages)


def test_workers_that_fail_while_the_controller_is_away_are_restarted(rig):
    workers, before, old = rig.pids(), restarts(rig), controller(rig)
    with rig.traffic():
        os.kill(old, signal.SIGSTOP)
        os.kill(workers["decode-0"], signal.SIGKILL)
        os.kill(workers["prefill-0"], signal.SIGSTOP)
        wait_for(lambda: rig.service.get("ready")[0] == 503)
        os.kill(old, signal.SIGKILL)
        wait_for(lambda: restarts(rig) == before + 2)
    rig.service.wait_until_idle()
    assert not set(rig.pids().values()) & set(workers.values())


def test_a_worker_killed_as_it_loads_is_started_again(rig):
    def loading():
        known = {controller(rig), *rig.pids().values()}
        actors = [p for p in alive(rig.service.descendants()) if "WorkerActor" in p.cmdline()[0]]
        return [process for process in actors if process.pid not in known]

    with ThreadPoolExecutor(1) as pool:
        with rig.holding("load") as reached:
            os.kill(rig.pids()["decode-0"], signal.SIGKILL)
            reached()
            waiting = pool.submit(rig.check)
            (process,) = loading()
            process.kill()
            error = wait_for(lambda: rig.service.workers()["decode-0"]["error"])
        assert "died while starting" in error and waiting.result().migrations == 0
