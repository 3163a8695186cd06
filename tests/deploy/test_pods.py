"""The chart's pods as local processes: from nothing to a reply, through losses, to the end."""

import base64
import contextlib
import copy
import json
import re
import socket
import ssl
import subprocess
import urllib.request
from functools import partial
from pathlib import Path

import pytest
import yaml

from disagg.client import Client
from tests.support.certificates import issue
from tests.support.hosts import ROOT, needs, needs_isolation
from tests.support.kubernetes import pod_templates, rendered
from tests.support.pods import Node
from tests.support.service import wait_for
from tests.support.tokenizer import with_tokenizer
from tests.support.traffic import traffic

pytestmark = pytest.mark.deploy

GATEWAY = "127.0.0.20"
LONG = dict(temperature=0, max_tokens=400)
VALUES = (
    "model=/mnt/models/tiny",
    "accelerator=cpu",
    "modelCache.existingClaim=models",
    "prefill.tensorParallel=2",
    "prefill.resources.requests.cpu=1",
    "decode.resources.requests.cpu=1",
    "drainSeconds=120",  # a loaded machine may take long over a reply
    "settings.cache_tokens=4096",
    "decode.settings.max_seqs=7",
    "settings.step_timeout_seconds=120",
)
KUBERAY = dict(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="1" * 64, FQ_RAY_IP="disagg-head-svc")


@pytest.fixture
def install(checkpoint, tmp_path):
    """install(*values) gives a node that has the release's objects and volumes."""
    needs("helm", "setpriv", "ip")
    needs_isolation()
    with_tokenizer(checkpoint("kimi_linear"), tmp_path / "models/tiny")
    claims = {"models": tmp_path / "models", "disagg-head": tmp_path / "store"}
    claims["disagg-head"].mkdir()
    claims["disagg-head"].chmod(0o777)
    names = {"disagg": GATEWAY, "disagg-head-svc": "127.0.0.10"}
    return lambda *values: Node(tmp_path, rendered(*VALUES, *values), names, claims)


def start_ray_pod(node, group, number):
    spec = pod_templates(node.objects["RayCluster", "disagg"])[group]["spec"]
    return node.start(f"{group}-{number}", spec, f"127.0.0.{number}", **KUBERAY)


@contextlib.contextmanager
def unreachable(address):
    """Or whatever listens on every interface would answer at a lost pod's address."""
    route = "unreachable", address, "table", "local"
    subprocess.run(["ip", "route", "add", *route], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "route", "delete", *route], check=True)


def resized(decode):
    return rendered(*VALUES, f"decode.replicas={decode}")["ConfigMap", "disagg"]


def tokens_of(responses):
    return [token for response in responses for token in response.token_ids]


def test_the_pods_serve_through_every_loss_and_stop(install):
    node = install()
    objects, key = node.objects, node.secret("disagg-keys", "api-key")
    start = partial(start_ray_pod, node)

    def get(route, port=8000):
        request = urllib.request.Request(f"http://{GATEWAY}:{port}/{route}")
        request.add_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request) as response:
            return response.read().decode()

    def controller():
        return json.loads(get("status"))["controller"]

    def workers():
        return {worker["id"]: worker for worker in json.loads(get("status"))["workers"]}

    def ready_hosts():
        ready = [worker for worker in workers().values() if worker["state"] == "ready"]
        return sorted((worker["role"], worker["address"].partition(":")[0]) for worker in ready)

    with node.stack, Client(f"{GATEWAY}:50051", api_key=key) as client:
        # The pods share a network here, so the second gateway has other ports.
        spec = objects["Deployment", "disagg-gateway"]["spec"]["template"]["spec"]
        gateway, other_spec = node.start("gateway", spec, GATEWAY), copy.deepcopy(spec)
        other_spec["containers"][0]["args"] += ["--grpc-port=50053", "--http-port=8003"]
        other, head = node.start("gateway-2", other_spec, "127.0.0.21"), start("head", 10)
        wait_for(lambda: "waiting for a Ray node" in head.running["ray"].output())
        assert all(head.passes("ray", kind) for kind in ("startup", "liveness", "readiness"))
        wait_for(lambda: gateway.passes("gateway", "liveness"))
        assert not gateway.passes("gateway", "readiness")
        prefill, decode = start("prefill", 11), start("decode", 12)
        wait_for(lambda: gateway.passes("gateway", "readiness"), 240)
        assert prefill.passes("ray", "liveness") and decode.passes("ray", "readiness")
        assert ready_hosts() == [("decode", decode.address), ("prefill", prefill.address)]
        assert [p for p in prefill.running["ray"].processes() if "RankActor" in str(p.cmdline())]
        assert workers()["decode-0"]["slots"] == 7 < workers()["prefill-0"]["slots"]

        test = node.start("test", objects["Pod", "disagg-test"]["spec"], "127.0.0.13")
        assert test.running["generate"].process.wait(60) == 0
        assert "4 tokens in (4 transferred), 8 out" in test.running["generate"].output()
        moved = r'^disagg_kv_transfer_bytes_total\S*transport="(\w+)"\S* [1-9]'
        assert re.findall(moved, get("metrics", 8001), re.M) == ["grpc"]

        spec = yaml.safe_load((ROOT / "deploy/sidecar-pod.yaml").read_text())["spec"]
        example = node.start("example", spec, "127.0.0.14")
        wait_for(lambda: example.passes("gateway", "startup"))
        assert example.run("app").process.wait(60) == 0
        assert "20 out" in example.running["app"].output()

        expected, before = client.generate([1, 2], **LONG).token_ids, workers()

        def short():
            reply = client.generate([1, 2], temperature=0, max_tokens=4, timeout=30)
            assert reply.token_ids == expected[:4] and not reply.usage.migrations

        @contextlib.contextmanager
        def undisturbed():
            """A stream begins before the block, and new requests are served throughout."""
            stream = client.stream([1, 2], **LONG)
            responses = [next(stream)]
            with traffic([short]) as (served,):
                yield
            responses += stream
            assert tokens_of(responses) == expected and not responses[-1].finish.usage.migrations
            print(f"{len(served)} new requests, none failed")

        # One gateway is killed, with a request of its own; and then the controller.
        with undisturbed(), Client(f"{other.address}:50053", api_key=key) as doomed:
            lost = doomed.stream([1, 2], **LONG)
            next(lost)
            other.kill()
            (actor,) = (
                p for p in head.running["ray"].processes() if "Controller" in p.cmdline()[0]
            )
            actor.kill()
            wait_for(lambda: controller()["restarts"] == 1)

        # The head pod is lost. The next has another address, and more replicas to give.
        node.stack.enter_context(unreachable(head.address))
        with undisturbed():
            head.kill()
            objects["ConfigMap", "disagg"] = resized(2)
            node.resolve(**{"disagg": GATEWAY, "disagg-head-svc": "127.0.0.16"})
            head = start("head", 16)
            wait_for(lambda: controller()["address"] == f"{head.address}:7000")
            wait_for(lambda: "waiting for room" in str(workers().get("decode-1")))
        assert all(workers()[name]["pid"] == worker["pid"] for name, worker in before.items())

        # The first decode pod is deleted as the second comes.
        second = start("decode", 15)
        stream = client.stream([1, 2], **LONG)
        responses = [next(stream)]
        decode.terminate()
        responses += stream
        assert tokens_of(responses) == expected and not responses[-1].finish.usage.migrations
        decode.exits()
        assert "did not finish draining" not in decode.running["ray"].output()
        assert "draining decode-0, whose node is leaving" in head.running["ray"].output()
        wait_for(lambda: ("decode", second.address) in ready_hosts())
        assert workers()["prefill-0"]["pid"] == before["prefill-0"]["pid"]

        # helm upgrade --set decode.replicas=1
        objects["ConfigMap", "disagg"] = resized(1)
        head.sync_volumes()
        wait_for(lambda: json.loads(get("status"))["settled"])

        # The head pod is evicted, which leaves the fleet serving.
        with undisturbed():
            head.terminate()
            assert head.exits() == [0]
        assert "never retrieved" not in head.running["ray"].output()

        stream = client.stream([1, 2], **LONG)
        responses = [next(stream)]
        gateway.terminate()
        assert tokens_of([*responses, *stream]) == expected and gateway.exits() == [0]


def test_the_pods_use_the_tls_secrets(install, tmp_path):
    node = install("tls.gatewaySecret=outer", "tls.clusterSecret=inner", "prefill.replicas=0")
    for name in ("outer", "inner"):
        files = (base64.b64encode(Path(file).read_bytes()) for file in issue(tmp_path, name))
        data = dict(zip(("tls.crt", "tls.key", "ca.crt"), files, strict=True))
        node.objects["Secret", name] = dict(data=data)
    with node.stack:
        spec = node.objects["Deployment", "disagg-gateway"]["spec"]["template"]["spec"]
        gateway, head = node.start("gateway", spec, GATEWAY), start_ray_pod(node, "head", 10)
        wait_for(lambda: head.passes("ray", "startup"))
        start_ray_pod(node, "decode", 12)
        wait_for(lambda: gateway.passes("gateway", "readiness"), 240)
        test = node.start("test", node.objects["Pod", "disagg-test"]["spec"], "127.0.0.13")
        assert test.running["generate"].process.wait(60) == 0
        assert "8 out" in test.running["generate"].output()
        for port, authority in ((50051, "outer"), (7000, "inner")):
            tls = ssl.create_default_context(cafile=tmp_path / f"{authority}.pem")
            tls.set_alpn_protocols(["h2"])
            address = head.address if port == 7000 else GATEWAY
            with tls.wrap_socket(socket.socket(), server_hostname="disagg") as connection:
                connection.connect((address, port))
