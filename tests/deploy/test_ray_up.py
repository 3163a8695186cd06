"""The shipped cluster file, with its blanks filled in, against two hosts with sshd."""

import json
import re
import urllib.request

import psutil
import pytest

from disagg.client import Client, RequestError
from tests.support.hosts import ROOT, needs, needs_isolation
from tests.support.service import alive, wait_for
from tests.support.ssh_hosts import HEAD, WORKER, is_listening, ssh_hosts

pytestmark = pytest.mark.deploy

PROMPT, GREEDY = list(range(1, 70)), dict(temperature=0, max_tokens=8)


def get(route, key):
    request = urllib.request.Request(f"http://{HEAD}:8000/{route}")
    request.add_header("Authorization", f"Bearer {key}")
    with urllib.request.urlopen(request) as response:
        return response.read().decode()


def workers(key):
    return {w["id"]: (w["address"], w["pid"]) for w in json.loads(get("status", key))["workers"]}


def named(host, *parts):
    return [p for p in alive(host.processes()) if set(parts) <= {p.name(), *p.cmdline()}]


def cluster_processes(host):
    """Ray's log monitor, which holds nothing, stays for a minute longer than these."""
    return [p for p in alive(host.processes()) if p.name().startswith(("ray", "gcs_server"))]


def test_up_again_changed_down_and_up(checkpoint, tmp_path):
    needs("sshd", "rsync")
    needs_isolation()
    with ssh_hosts(tmp_path) as rig:

        def launch(action, model):
            blanks = {"HEAD_HOST": HEAD, "WORKER_HOST": WORKER, "SSH_USER": "root"}
            blanks |= {"MODEL": str(model), "~/.ssh/disagg": str(rig.key)}
            shipped = (ROOT / "deploy/cluster.yaml").read_text()
            filled = re.sub("|".join(blanks), lambda blank: blanks[blank[0]], shipped)
            (tmp_path / "cluster.yaml").write_text(filled)
            return rig.ray(action, "-y", tmp_path / "cluster.yaml")

        code, output = launch("up", "/no/such/model")
        assert code != 0 and "model /no/such/model not found" in output

        model = checkpoint("glm5_next")
        code, output = launch("up", model)
        assert code == 0 and "disagg answers" in output
        key = (rig.home(HEAD) / ".disagg/api-key").read_text().strip()
        assert key not in output
        for host in rig.hosts.values():
            (raylet,) = named(host, "raylet")
            assert raylet.rlimit(psutil.RLIMIT_NOFILE)[0] > 1024
            assert raylet.environ()["RAY_grpc_client_keepalive_time_ms"] == "20000"
        with Client(f"{HEAD}:50051") as stranger, pytest.raises(RequestError, match="API key"):
            stranger.generate(PROMPT, **GREEDY)
        with Client(f"{HEAD}:50051", api_key=key) as client:
            first = client.generate(PROMPT, **GREEDY)
            assert first.usage.transferred_tokens == len(PROMPT)
            before = workers(key)
            hosts = {name: address.partition(":")[0] for name, (address, _) in before.items()}
            assert hosts == {"prefill-0": HEAD, "decode-0": WORKER}
            moved = r'^disagg_kv_transfer_bytes_total\S*transport="(\w+)"\S* [1-9]'
            assert re.findall(moved, get("metrics", key), re.M) == ["grpc"]

            code, output = launch("up", model)
            assert code == 0 and "disagg answers" in output
            assert workers(key) == before
            assert client.generate(PROMPT, **GREEDY).token_ids == first.token_ids

            (service,) = named(rig.hosts[HEAD], "disagg", "serve")
            service.kill()
            wait_for(lambda: not is_listening(HEAD, 50051))
            wait_for(lambda: is_listening(HEAD, 50051))
        with Client(f"{HEAD}:50051", api_key=key) as client:
            assert client.generate(PROMPT, **GREEDY).token_ids == first.token_ids

        def serves(model):
            assert launch("up", model)[0] == 0
            with Client(f"{HEAD}:50051", api_key=key) as client:
                assert client.model_info().name == str(model)
                return client.generate(PROMPT, **GREEDY).token_ids

        assert serves(checkpoint("llama")) != first.token_ids

        assert all(map(cluster_processes, rig.hosts.values()))
        assert launch("down", model)[0] == 0
        wait_for(lambda: not named(rig.hosts[HEAD], "supervise"), 20)
        assert not is_listening(HEAD, 50051)
        wait_for(lambda: not any(map(cluster_processes, rig.hosts.values())))
        assert serves(model) == first.token_ids
