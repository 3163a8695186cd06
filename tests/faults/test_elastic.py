"""Scaling and restarting real fleets under load."""

import asyncio
import os
import shutil
import signal

import psutil
import pytest

from tests.support.faults import CASES, rigged
from tests.support.service import alive, disagg, wait_for
from tests.support.wire import Wire

pytestmark = pytest.mark.faults

DRAIN_SECONDS = 40  # one test waits it out, and in others a loaded machine must end its replies


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    return shutil.copytree(checkpoint("kimi_linear"), tmp_path_factory.mktemp("model") / "own")


@pytest.fixture(scope="module")
def shared(model, tmp_path_factory):
    with rigged(model, tmp_path_factory.mktemp("faults"), "--drain-seconds", DRAIN_SECONDS) as rig:
        yield rig


@pytest.fixture
def rig(shared):
    scale(shared, "--prefill", 1, "--decode", 1)
    yield shared
    shared.service.wait_until_idle()
    assert shared.service.metric("disagg_worker_restarts_total") == 0


def scale(rig, *flags):
    result = rig.command("scale", *flags)
    assert result.returncode == 0, result
    return result.stdout


def roles(rig):
    return sorted(worker["role"] for worker in rig.service.workers().values())


def states(rig):
    return [worker["state"] for worker in rig.service.workers().values()]


def test_scaling_up_and_down_under_load(rig):
    with rig.traffic():
        assert "2 prefill and 2 decode workers are ready" in scale(
            rig, "--prefill", 2, "--decode", 2
        )
        assert roles(rig) == ["decode", "decode", "prefill", "prefill"]
        for name in rig.pids():
            wait_for(lambda name=name: f'worker="{name}"' in steps_taken(rig))
        processes = [psutil.Process(pid) for pid in rig.pids().values()]
        scale(rig, "--prefill", 0, "--decode", 1)
    assert roles(rig) == ["decode"] and not rig.check().transferred_tokens
    wait_for(lambda: len(alive(processes)) == 1)


def steps_taken(rig):
    lines = rig.service.get("metrics")[1].splitlines()
    return "".join(line for line in lines if line.startswith("disagg_step_seconds_count"))


def test_a_draining_worker_finishes_its_transfers(rig):
    with rig.holding("transfer") as reached:
        finish = rig.start_cases()
        reached()
        rig.wait_until_open("prefill")
        scale(rig, "--prefill", 0, "--no-wait")
        wait_for(lambda: "draining" in states(rig))
    assert all(usage.transferred_tokens for usage in finish())


def test_requests_that_outlast_a_drain_move_even_if_the_controller_dies(rig):
    scale(rig, "--decode", 2)
    with rig.holding("decode") as reached:
        finish = rig.start_cases()
        reached()
        rig.wait_until_open("decode")
        scale(rig, "--decode", 1, "--no-wait")
        wait_for(lambda: "draining" in states(rig))
        os.kill(rig.service.status()["controller"]["pid"], signal.SIGKILL)
        wait_for(lambda: roles(rig) == ["decode", "prefill"])
    assert sum(usage.migrations for usage in finish()) == len(CASES) // 2


@pytest.mark.parametrize(("role", "stage"), [("prefill", "transfer"), ("decode", "decode")])
def test_sigterm_drains_a_worker_while_another_takes_its_place(rig, role, stage):
    (pid,) = (worker["pid"] for worker in rig.service.workers().values() if worker["role"] == role)
    process = psutil.Process(pid)
    with rig.holding(stage) as reached:
        finish = rig.start_cases()
        reached()
        rig.wait_until_open(role)
        process.terminate()
        wait_for(lambda: "draining" in states(rig))
    assert all(usage.transferred_tokens and not usage.migrations for usage in finish())
    wait_for(lambda: not alive([process]))


def test_a_restart_replaces_one_worker_at_a_time_under_load(rig):
    old = set(rig.pids().values())

    def settled():
        status = rig.service.status()
        ready = [worker["role"] for worker in status["workers"] if worker["state"] == "ready"]
        assert set(ready) == {"prefill", "decode"} and len(status["workers"]) <= 3
        return status["settled"]

    with rig.traffic() as usages:
        assert rig.command("restart", "--no-wait").returncode == 0
        wait_for(settled, 240)
    assert roles(rig) == ["decode", "prefill"] and not old & set(rig.pids().values())
    assert usages


def test_a_restart_onto_other_weights_stops_and_keeps_the_old_workers(rig, model, checkpoint):
    def install(seed):
        shutil.copy(checkpoint("kimi_linear", seed) / "model.safetensors", model / "next")
        (model / "next").replace(model / "model.safetensors")

    old = set(rig.pids().values())
    with rig.traffic(1):
        install(seed=1)
        result = rig.command("restart")
        assert result.returncode == 1 and "differs from the fleet: weights is" in result.stderr
        assert old < set(rig.pids().values())
        install(seed=0)
        wait_for(lambda: rig.service.status()["settled"], 240)


def test_scaling_needs_the_cluster_secret(rig, tmp_path):
    (tmp_path / "secret").write_text("not-the-one-that-it-made")
    result = rig.command("scale", "--decode", 2, "--cluster-secret-file", tmp_path / "secret")
    assert result.returncode == 1 and "cluster secret is missing or wrong" in result.stderr

    async def from_elsewhere():
        async with Wire(rig.service.http_address) as relay:
            return await asyncio.to_thread(disagg, "restart", "--address", relay.address)

    stranger = asyncio.run(from_elsewhere())
    assert stranger.returncode == 1 and "--cluster-secret-file" in stranger.stderr
    assert rig.service.status()["settled"] and roles(rig) == ["decode", "prefill"]


def test_on_full_gpus_a_restart_retires_first_and_growth_is_refused(checkpoint, tmp_path):
    """Ray is told of one GPU, which the workers then do not find."""
    pretend = dict(RAY_OVERRIDE_RESOURCES='{"GPU": 1}', CUDA_VISIBLE_DEVICES="99")
    with rigged(checkpoint("kimi_linear"), tmp_path, **pretend) as rig:
        old = set(rig.pids().values())
        assert "3 workers do not fit" in rig.command("scale", "--decode", 2).stderr

        def settled():
            status = rig.service.status()
            assert sum(bool(worker["pid"]) for worker in status["workers"]) <= 2
            return status["settled"]

        with rig.traffic():
            assert rig.command("restart", "--no-wait").returncode == 0
            wait_for(settled, 240)
        assert not old & set(rig.pids().values())


def test_autoscaling_follows_each_roles_own_load(checkpoint, tmp_path):
    flags = "--max-prefill", 2, "--max-decode", 2, "--autoscale-seconds", 1, "--max-seqs", 8
    with rigged(checkpoint("kimi_linear"), tmp_path, *flags) as rig:

        def settles_at(prefill, decode):
            wanted = dict(prefill=prefill, decode=decode)
            wait_for(lambda: (s := rig.service.status())["settled"] and s["wanted"] == wanted)

        settles_at(1, 1)
        with rig.holding("prefill"):  # prompts queue; 6 of the decode worker's 8 slots are taken
            finish = rig.start_cases()
            settles_at(2, 1)
        finish()
        with rig.holding("decode"):  # a full cache, and no prompt waits for a prefill worker
            with rig.holding("transfer"):  # until every slot is taken
                finishes = [rig.start_cases(), rig.start_cases()]
                rig.wait_until_open("prefill", 8)
            settles_at(1, 2)
        assert all(finish() for finish in finishes)
        settles_at(1, 1)
        assert "above --max-decode 2" in rig.command("scale", "--decode", 3).stderr
