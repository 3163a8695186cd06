"""Starting, stopping and losing processes."""

import os
import re
import shutil
import signal
import socket

import psutil
import pytest

from tests.oracle.tiny_models import prompt
from tests.support.ray_cluster import ray_cluster
from tests.support.service import DISAGG, alive, disagg, serving, wait_for


def assert_one_line(result, naming):
    assert result.returncode == 1 and not result.stdout
    (line,) = result.stderr.splitlines()
    assert naming in line


def test_a_port_in_use_is_one_line(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = disagg("serve", checkpoint("llama"), "--grpc-port", port, "--http-port", 0)
    assert_one_line(result, f"127.0.0.1:{port} (--grpc-port): Address already in use")


@pytest.mark.parametrize("model", ["./no/such/folder", "nobody/no-such-model"])
def test_a_missing_model_is_one_line(model):
    result = disagg("serve", model, "--grpc-port", 0, "--http-port", 0, HF_HUB_OFFLINE="1")
    assert_one_line(result, f"model {model} not found")


def test_a_worker_that_cannot_load_is_one_line(checkpoint, tmp_path):
    config = shutil.copytree(checkpoint("llama"), tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace('"silu"', '"gelu"'))
    result = disagg("serve", config.parent, "--grpc-port", 0, "--http-port", 0)
    assert_one_line(result, "hidden_act = 'gelu' is not implemented")


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_local_run_stays_on_loopback_and_out_of_home(checkpoint, tmp_path, ranks):
    trace, home = tmp_path / "trace", tmp_path / "home"
    home.mkdir()
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", 0, "-e", calls, "-o", trace]
    with serving(
        checkpoint("llama"), "--tensor-parallel", ranks, command=[*strace, *DISAGG], HOME=str(home)
    ) as service:
        assert service.client.generate([1, 2, 3], max_tokens=3).usage.transferred_tokens == 3
        assert service.get("metrics")[0] == 200
        service.descendants()[0].terminate()
        assert service.process.wait(60) == 0
    text = trace.read_text()
    addresses = re.findall(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"', text)
    assert len(addresses) > 10
    assert {v4 or v6 for v4, v6 in addresses} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in text
    assert not (home / ".ray").exists()


@pytest.mark.slow
def test_two_services_do_not_meet_and_a_killed_one_leaves_nothing(checkpoint):
    with serving(checkpoint("llama"), "--prefill", 0) as first:
        before = first.workers()
        assert list(before) == ["decode-0"]
        with serving(checkpoint("qwen3"), "--prefill", 0) as second:
            assert second.client.model_info().model_type == "qwen3"
            started = second.descendants()
            second.process.kill()
            second.process.wait()
            wait_for(lambda: not alive(started), 40)  # Ray alone would take a minute
        assert first.client.generate([1, 2], max_tokens=2).usage.transferred_tokens == 0
        assert first.workers() == before


@pytest.mark.slow
def test_joining_a_cluster_leaves_it_running_and_empty(checkpoint):
    with ray_cluster() as cluster:
        with serving(checkpoint("llama"), *cluster.flags, **cluster.environment) as service:
            assert service.client.generate([1, 2], max_tokens=2).usage.transferred_tokens == 2
            workers = [psutil.Process(worker["pid"]) for worker in service.workers().values()]
            assert set(workers) < set(cluster.process.children(recursive=True))
        wait_for(lambda: not alive(workers))
        assert cluster.leftovers() == 0


@pytest.mark.parametrize("sent", [pytest.param("SIGINT", marks=pytest.mark.slow), "SIGTERM"])
def test_a_signal_to_the_process_group_lets_a_running_request_finish(checkpoint, sent):
    with serving(checkpoint("llama")) as service:
        stream = service.client.stream([1, 2], max_tokens=600)
        next(stream)
        started = service.descendants()
        os.killpg(service.process.pid, getattr(signal, sent))
        assert list(stream)[-1].finish.usage.completion_tokens == 600
        assert service.process.wait(60) == 0 and not alive(started)
        assert "Traceback" not in service.output()


@pytest.mark.parametrize("processes", [1, 6], ids=["Ray is starting", "workers are loading"])
def test_sigterm_during_start_up(checkpoint, processes):
    with serving(checkpoint("llama"), ready=False) as service:
        wait_for(lambda: len(service.descendants()) >= processes)
        started = service.descendants()
        service.process.terminate()
        assert service.process.wait(60) == 0 and not alive(started)
        assert "Traceback" not in service.output()


@pytest.mark.faults
def test_killed_workers_come_back_and_the_stream_goes_on(checkpoint):
    options = dict(seed=1, temperature=0.8, max_tokens=300)
    with serving(checkpoint("kimi_linear")) as service:
        expected = service.client.generate(prompt(30), **options).token_ids
        stream = service.client.stream(prompt(30), **options)
        responses = [next(stream), next(stream)]
        for worker in service.workers().values():
            os.kill(worker["pid"], signal.SIGKILL)
        wait_for(lambda: service.get("ready")[0] == 503)
        responses += stream
        assert [token for response in responses for token in response.token_ids] == expected
        assert responses[-1].finish.usage.migrations == 1
        wait_for(lambda: all(w["state"] == "ready" for w in service.workers().values()))
        assert service.get("ready")[0] == 200
        assert service.client.generate(prompt(30), max_tokens=2).usage.transferred_tokens == 30
        assert "disagg_worker_restarts_total 2.0" in service.get("metrics")[1]
