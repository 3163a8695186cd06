"""Starting, stopping and losing processes."""

import contextlib
import os
import re
import shutil
import signal
import socket

import pytest

from disagg.launcher.signals import no_signal_lost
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


@pytest.mark.parametrize(
    ("ranks", "sent"), [(1, "SIGTERM"), pytest.param(2, "SIGINT", marks=pytest.mark.slow)]
)
def test_a_local_run_stays_on_loopback_and_drains_on_a_signal(checkpoint, tmp_path, ranks, sent):
    """The signal goes to the whole process group, as from Ctrl-C or `timeout`."""
    trace, home = tmp_path / "trace", tmp_path / "home"
    home.mkdir()
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    # With -o, strace itself ignores the signal.
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", 0, "-e", calls, "-o", trace]
    command = [*strace, *DISAGG] if (traced := shutil.which("strace")) else DISAGG
    flags = "--tensor-parallel", ranks, "--drain-seconds", 200  # a traced reply is slow
    with serving(checkpoint("llama"), *flags, command=command, HOME=str(home)) as service:
        assert service.client.generate([1, 2, 3], max_tokens=3).usage.transferred_tokens == 3
        assert service.get("metrics")[0] == 200
        started = service.descendants()
        stream = service.client.stream([1, 2], max_tokens=200)
        next(stream)
        os.killpg(service.process.pid, getattr(signal, sent))
        assert list(stream)[-1].finish.usage.completion_tokens == 200
        assert service.process.wait(60) == 0 and not alive(started)
        assert "Traceback" not in service.output()
    assert not (home / ".ray").exists()
    if not traced:
        pytest.skip("it drained; to see its addresses needs strace")
    text = trace.read_text()
    addresses = re.findall(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"', text)
    assert len(addresses) > 10
    assert {v4 or v6 for v4, v6 in addresses} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in text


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


def test_a_signal_whose_exception_is_dropped_still_stops_the_start_up(request):
    # A shell's background job inherits SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with no_signal_lost():
        pass
    with pytest.raises(KeyboardInterrupt), no_signal_lost(), contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("processes", [2, 7], ids=["Ray is starting", "workers are loading"])
def test_sigterm_during_start_up(checkpoint, processes):
    with serving(checkpoint("llama"), ready=False) as service:
        wait_for(lambda: len(service.descendants()) >= processes)
        started = service.descendants()
        service.process.terminate()
        assert service.process.wait(60) == 0 and not alive(started)
        assert "Traceback" not in service.output()
