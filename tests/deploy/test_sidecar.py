"""`disagg gateway` beside a running fleet."""

import contextlib
import json
import os
import pty
import select
import signal
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from disagg.client import Client, RequestError
from tests.support.hosts import running
from tests.support.service import DISAGG, Service, disagg, serving, user_environment, wait_for
from tests.support.tokenizer import with_tokenizer

pytestmark = pytest.mark.deploy

GREEDY = dict(temperature=0, max_tokens=12)
CHAT = [{"role": "user", "content": "a private remark"}]
LONG_DRAIN = "--drain-seconds", 200  # a loaded machine may take long over a reply
PORTS = "--grpc-port", 0, "--http-port", 0


@contextlib.contextmanager
def sidecar(folder, controller, *flags):
    log = folder / f"sidecar-{time.monotonic_ns()}.log"
    command = [*DISAGG, "gateway", "--controller", controller, *flags]
    with running(command, log, env=user_environment()) as started, log.open("rb") as stream:
        yield Service(started.process, stream)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def events(service):
    lines = service.output().splitlines()
    return [json.loads(line) for line in lines if not line.startswith("ready: ")]


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    return with_tokenizer(checkpoint("kimi_linear"), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def fleet(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "template").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    (folder / "serve.yaml").write_text("decode: 1\nwatch_config: true\n")
    flags = "--chat-template", folder / "template", "--served-model-name", "tiny"
    with serving(model, *flags, "--config", folder / "serve.yaml") as service:
        service.controller, service.file = service.status()["controller"]["address"], folder
        yield service


def test_two_sidecars_share_one_fleet(fleet, tmp_path):
    sockets = "--grpc-socket", tmp_path / "grpc", "--http-socket", tmp_path / "http"
    with (
        sidecar(tmp_path, fleet.controller, *PORTS) as first,
        sidecar(tmp_path, fleet.controller, *sockets) as second,
    ):
        first.wait_until_ready()
        wait_for(lambda: "ready: gRPC on unix:" in second.output())
        expected = fleet.client.generate(CHAT, **GREEDY)
        assert expected.usage.prompt_tokens == len("[a private remark]")
        before = fleet.metric("disagg_requests_total")
        with Client(f"unix:{tmp_path}/grpc") as local:
            streams = [client.stream(CHAT, **GREEDY) for client in (first.client, local) * 2]
            heads = [next(stream).text for stream in streams]
            for head, stream in zip(heads, streams, strict=True):
                assert head + "".join(response.text for response in stream) == expected.text
            assert local.model_info() == fleet.client.model_info()

        assert first.metric("disagg_requests_total") == 2
        assert fleet.metric("disagg_requests_total") == before
        assert "worker" not in first.get("metrics")[1]
        assert "decode-0" in disagg("status", "--address", f"unix:{tmp_path}/http").stdout
        taken = disagg("gateway", "--controller", fleet.controller, *sockets)
        assert "(--grpc-socket): Address already in use" in taken.stderr
        for gateway in (first, second):
            libraries = Path(f"/proc/{gateway.process.pid}/maps").read_text()
            assert "cygrpc" in libraries
            assert "libtorch" not in libraries and "_raylet" not in libraries

        second.process.kill()
        second.process.wait()
        with sidecar(tmp_path, fleet.controller, *sockets, *LONG_DRAIN) as third:
            wait_for(lambda: "ready: " in third.output())
            with Client(f"unix:{tmp_path}/grpc") as local:
                stream = local.stream([1, 2], max_tokens=200)
                next(stream)
                third.process.terminate()
                assert list(stream)[-1].finish.usage.completion_tokens == 200
            assert third.process.wait(30) == 0
        assert not (tmp_path / "grpc").exists() and not (tmp_path / "http").exists()


def test_a_sidecar_names_what_keeps_it_out(fleet, tmp_path):
    (tmp_path / "secret").write_text("w" * 32)
    wrong = "--cluster-secret-file", tmp_path / "secret"
    for flags, named in [
        (("--controller", fleet.controller, *wrong), "the cluster secret is missing or wrong"),
        (("--controller", fleet.grpc_address, *wrong), "is not a controller"),
        (("--controller", f"127.0.0.1:{free_port()}"), "--cluster-secret-file"),
        (("--controller", "nowhere"), "must be HOST:PORT"),
    ]:
        result = disagg("gateway", *flags, *PORTS)
        assert result.returncode == 1 and named in result.stderr.splitlines()[-1], result
        assert "Traceback" not in result.stderr


def test_one_request_id_is_in_the_logs_of_every_process(fleet, tmp_path):
    name = 'mine\n"1"'
    with sidecar(tmp_path, fleet.controller, *PORTS) as gateway:
        gateway.wait_until_ready()
        gateway.client.generate("another private remark", request_id=name, **GREEDY)

        def told():
            lines = events(fleet) + events(gateway)
            return {line["process"]: line for line in lines if line.get("request_id") == name}

        wait_for(lambda: set(told()) == {"sidecar", "decode-0", "prefill-0"}, 20)
        assert told()["sidecar"]["outcome"] == "length"
        assert told()["sidecar"]["completion_tokens"] == 12
        assert "private" not in fleet.output() + gateway.output()


def test_watch_shows_a_resize_that_the_file_asks_for(fleet):
    ours, theirs = pty.openpty()
    command = [*DISAGG, "status", "--watch", "--interval", "0.2", "--address", fleet.http_address]
    # A shell's background job inherits SIGINT ignored.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    environment = user_environment(TERM="xterm")
    watch = subprocess.Popen(command, stdout=theirs, env=environment, preexec_fn=heed)
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return text.encode() in screen

    try:
        wait_for(lambda: shows("decode-0"))
        assert not shows("decode-1")
        (fleet.file / "serve.yaml").write_text("decode: two\nwatch_config: true\n")
        wait_for(lambda: "--decode must be a whole number" in fleet.output() and shows(""), 20)
        (fleet.file / "serve.yaml").write_text("decode: 2\nwatch_config: true\n")
        wait_for(lambda: shows("decode-1") and shows("starting"))
        assert shows("\x1b[2K")  # it draws over its last picture
        watch.send_signal(signal.SIGINT)
        wait_for(lambda: shows("") and watch.poll() is not None)
        assert watch.returncode == 0
    finally:
        watch.kill()
    fleet.wait_until_idle()
    assert fleet.status()["wanted"] == {"prefill": 1, "decode": 2}


def test_a_sidecar_outlives_its_fleet_and_follows_the_next(model, checkpoint, tmp_path):
    (tmp_path / "secret").write_text("s" * 32)
    port, secret = free_port(), ("--cluster-secret-file", tmp_path / "secret")
    flags = "--prefill", 0, "--controller-port", port, *secret
    http = free_port()
    own = "--grpc-port", 0, "--http-port", http, "--worker-wait-seconds", 200
    with sidecar(tmp_path, f"127.0.0.1:{port}", *own, *secret) as gateway:
        gateway.http_address = f"127.0.0.1:{http}"
        wait_for(lambda: any(c.laddr.port == http for c in psutil.net_connections()))
        assert [gateway.get(route)[0] for route in ("health", "ready", "status")] == [200, 503, 503]

        with serving(model, *flags, *LONG_DRAIN) as first:
            gateway.wait_until_ready()
            short, endless = (gateway.client.stream("hi", max_tokens=n) for n in (200, 1000))
            next(short), next(endless)
            first.process.terminate()
            assert list(short)[-1].finish.usage.completion_tokens == 200
            first.process.terminate()  # the second signal ends the drain
            assert first.process.wait(60) == 0

        with serving(checkpoint("llama"), *flags) as second:
            # Its tokens so far mean nothing to another model.
            with pytest.raises(RequestError, match="changed its model"):
                list(endless)
            wait_for(lambda: gateway.get("ready")[0] == 200)
            assert gateway.client.model_info() == second.client.model_info()
            ours, theirs = (s.client.generate([1, 2, 3], **GREEDY) for s in (gateway, second))
            assert ours.token_ids == theirs.token_ids and not ours.text
