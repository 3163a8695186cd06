"""The chart's pods as local processes: from nothing to a reply, through a resize, to the end."""

import copy
import json
import re
import urllib.request

import pytest
import yaml

from disagg.client import Client
from tests.support.hosts import ROOT, needs, needs_isolation
from tests.support.kubernetes import pod_templates, rendered
from tests.support.pods import Node
from tests.support.service import wait_for
from tests.support.tokenizer import with_tokenizer

pytestmark = pytest.mark.deploy

HEAD, GATEWAY = "127.0.0.10", "127.0.0.20"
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
    "settings.step_timeout_seconds=120",
)


def test_the_pods_serve_resize_and_stop(checkpoint, tmp_path):
    needs("helm", "setpriv")
    needs_isolation()
    with_tokenizer(checkpoint("kimi_linear"), tmp_path / "models/tiny")
    objects = rendered(*VALUES)
    templates = pod_templates(objects["RayCluster", "disagg"])
    names = {"disagg": GATEWAY, "disagg-head-svc": HEAD}
    node = Node(tmp_path, objects, names, claims={"models": tmp_path / "models"})
    key = node.secret("disagg-keys", "api-key")

    def start(group, number):
        kuberay = dict(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="1" * 64, FQ_RAY_IP="disagg-head-svc")
        spec = templates[group]["spec"]
        return node.start(f"{group}-{number}", spec, f"127.0.0.{number}", **kuberay)

    def get(route, port=8001):
        request = urllib.request.Request(f"http://{HEAD}:{port}/{route}")
        request.add_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request) as response:
            return response.read().decode()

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

        test = node.start("test", objects["Pod", "disagg-test"]["spec"], "127.0.0.13")
        assert test.running["generate"].process.wait(60) == 0
        assert "4 tokens in (4 transferred), 8 out" in test.running["generate"].output()
        moved = r'^disagg_kv_transfer_bytes_total\S*transport="(\w+)"\S* [1-9]'
        assert re.findall(moved, get("metrics"), re.M) == ["grpc"]

        spec = yaml.safe_load((ROOT / "deploy/sidecar-pod.yaml").read_text())["spec"]
        example = node.start("example", spec, "127.0.0.14")
        wait_for(lambda: example.passes("gateway", "startup"))
        assert example.run("app").process.wait(60) == 0
        assert "20 out" in example.running["app"].output()

        # helm upgrade --set decode.replicas=2
        before = workers()
        node.objects["ConfigMap", "disagg"] = rendered(*VALUES, "decode.replicas=2")[
            "ConfigMap", "disagg"
        ]
        head.sync_volumes()
        wait_for(lambda: "waiting for room" in (workers().get("decode-1", {}).get("error") or ""))
        expected = client.generate([1, 2], **LONG).token_ids

        # One gateway is killed, with a request of its own, beside a request on the other.
        with Client(f"{other.address}:50053", api_key=key) as doomed:
            lost, stream = doomed.stream([1, 2], **LONG), client.stream([1, 2], **LONG)
            next(lost)
            responses = [next(stream)]
            for process in other.running["gateway"].processes():
                process.kill()
            responses += stream
            assert [token for response in responses for token in response.token_ids] == expected

        # The first decode pod is deleted as the second comes.
        second = start("decode", 15)
        stream = client.stream([1, 2], **LONG)
        responses = [next(stream)]
        decode.terminate()
        responses += stream
        assert [token for response in responses for token in response.token_ids] == expected
        assert responses[-1].finish.usage.migrations == 0
        decode.exits()
        assert "did not finish draining" not in decode.running["ray"].output()
        assert "draining decode-0, whose node is leaving" in head.running["ray"].output()
        wait_for(lambda: ("decode", second.address) in ready_hosts())
        assert workers()["prefill-0"]["pid"] == before["prefill-0"]["pid"]

        stream = client.stream([1, 2], **LONG)
        responses = [next(stream)]
        head.terminate()
        gateway.terminate()
        responses += stream
        assert [token for response in responses for token in response.token_ids] == expected
        assert head.exits() == gateway.exits() == [0]
        assert "never retrieved" not in head.running["ray"].output()
