"""A real Prometheus, with the shipped configuration, on a loaded fleet that loses a worker."""

import json
import math
import os
import re
import signal
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.hosts import ROOT, needs, needs_isolation, running
from tests.support.kubernetes import run
from tests.support.service import disagg, serving, wait_for

pytestmark = pytest.mark.deploy

FOLDER = ROOT / "deploy/prometheus"


def rules():
    return yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]


def ask(route, **parameters):
    url = f"http://127.0.0.1:9090/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
    with urllib.request.urlopen(url) as response:
        return json.load(response)["data"]


def values(query):
    return [float(each["value"][1]) for each in ask("query", query=query)["result"]]


def counters(text):
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if family.type != "gauge"
    }


def test_every_alert_has_a_passing_test():
    needs("promtool")
    for command in ("check config prometheus.yaml", "test rules alerts_test.yaml"):
        result = run("promtool", *command.split(), cwd=FOLDER)
        assert result.returncode == 0, result
    tests = yaml.safe_load((FOLDER / "alerts_test.yaml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    for firing in (True, False):
        tested = {case["alertname"] for case in cases if ("exp_alerts" in case) == firing}
        assert tested == {rule["alert"] for rule in rules()}


@pytest.fixture(scope="module")
def watched(drafting, tmp_path_factory):
    """The fleet, after load and a restart, and every page of metrics read meanwhile."""
    needs("prometheus", "promtool")
    needs_isolation()
    folder = tmp_path_factory.mktemp("prometheus")
    config = (FOLDER / "prometheus.yaml").read_text().replace("15s", "1s")
    (folder / "prometheus.yaml").write_text(config)
    (folder / "alerts.yaml").symlink_to(FOLDER / "alerts.yaml")
    flags = (
        "--config.file=prometheus.yaml --storage.tsdb.path=data --web.listen-address=127.0.0.1:9090"
    )
    features = "--page-size", 16, "--speculative-tokens", 2, "--host-cache-gib", 1
    features += "--prefix-cache-dir", folder / "prefixes"
    with (
        running(["prometheus", *flags.split()], folder / "log", cwd=folder),
        serving(drafting("glm5_next"), "--http-port", 8000, *features) as service,
        ThreadPoolExecutor(1) as thread,
    ):

        def load():
            shape = (
                "--requests 12 --turns 2 --input-tokens 96 --shared-prefix 64 --output-tokens 16"
            )
            result = disagg("bench", "--address", service.grpc_address, *shape.split())
            assert result.returncode == 0, result

        wait_for(lambda: "ready to receive" in (folder / "log").read_text())
        wait_for(lambda: values("disagg_gateway_ready") == [1])
        load()
        pages, before = [service.get("metrics")[1]], service.workers()["decode-0"]["pid"]
        os.kill(before, signal.SIGKILL)
        loading = thread.submit(load)
        while not loading.done():
            pages.append(service.get("metrics")[1])
            time.sleep(0.1)
        loading.result()
        wait_for(lambda: values("sum(disagg_requests_total)") == [48])
        yield service, [*pages, service.get("metrics")[1]]


def test_counters_neither_vanish_nor_fall_while_a_worker_restarts(watched):
    service, pages = watched
    assert any('disagg_workers{role="decode",state="ready"} 0' in page for page in pages)
    readings = list(map(counters, pages))
    for earlier, later in pairwise(readings):
        assert all(later[series] >= value for series, value in earlier.items())
    labels = ("role", "decode"), ("transport", "shm"), ("worker", "decode-0")
    moved = [reading["disagg_kv_transfer_bytes_total", *labels] for reading in readings]
    assert 0 < moved[0] < moved[-1]
    assert service.metric("disagg_worker_restarts_total") == 1
    assert values('sum(resets({__name__="disagg_step_seconds_count"}[10m]))') == [0]


def test_promtool_finds_no_fault(watched):
    _, pages = watched
    for page in (pages[0], pages[1], pages[-1]):
        ours = re.sub(r"\bvllm:", "vllm_", page)  # the inference gateway's names have colons
        result = run("promtool", "check", "metrics", input=ours)
        assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_every_panel_has_data(watched):
    files = sorted((ROOT / "deploy/grafana/dashboards").glob("*.json"))
    assert len(files) == 5
    assert ask("label/job/values", **{"match[]": "disagg_gateway_ready"}) == ["disagg"]
    for panel in (panel for file in files for panel in json.loads(file.read_text())["panels"]):
        for target in panel["targets"]:
            query = target["expr"].replace("$job", "disagg").replace("$__rate_interval", "5m")
            assert (found := values(query)) and all(map(math.isfinite, found)), query
            labels = ask("query", query=query)["result"][0]["metric"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(labels)
            may_be_zero = "waiting|running|usage|fail|error|preempt|recomputed|migrat"
            assert any(found) or re.search(may_be_zero, query)


def test_alerts_read_series_that_exist_and_a_sound_fleet_fires_none(watched):
    for rule in rules():
        assert (selectors := re.findall(r"\w+{[^}]*}", rule["expr"]))
        assert all(map(values, selectors)), rule
    loaded = ask("rules")["groups"][0]["rules"]
    assert {(rule["health"], rule["state"] == "firing") for rule in loaded} == {("ok", False)}
