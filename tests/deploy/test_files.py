"""The deployment files, as far as they can be checked with no other program."""

import importlib.util
import json
import re
import subprocess
import sys
from collections import Counter

import pytest
import yaml

from disagg.cluster.packing import pack
from disagg.cluster.placement import name_workers, place
from disagg.common.errors import ConfigError
from disagg.common.metrics import GatewayMetrics, WorkerMetrics, fleet_metrics
from disagg.common.settings import ROLES, ServeConfig
from tests.support.hosts import ROOT

# In a process of its own: Ray reads its switches as it is imported.
VALIDATE = """
import json, sys
from ray.autoscaler._private.util import prepare_config, validate_config
for cluster in sys.argv[1:]:
    validate_config(prepare_config(json.loads(cluster)))
"""


def script(path):
    spec = importlib.util.spec_from_file_location("script", ROOT / "deploy" / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def cluster_file(name="cluster.yaml"):
    return yaml.safe_load((ROOT / "deploy" / name).read_text().replace("MODEL", "m"))


def plan_for(**ours):
    cluster = cluster_file()
    cluster["provider"] |= dict(head_ip="127.0.0.2", worker_ips=["127.0.0.3", "127.0.0.4"])
    cluster["provider"]["disagg"] |= ours
    return script("ray/plan.py").Plan(cluster)


def test_the_cluster_files_meet_rays_schema():
    examples = [cluster_file(file) for file in (ROOT / "deploy/ray/examples").iterdir()]
    clusters = [cluster_file(), aws := cluster_file("cluster-aws.yaml"), *examples]
    subprocess.run([sys.executable, "-c", VALIDATE, *map(json.dumps, clusters)], check=True)
    for cluster in clusters:
        assert all((ROOT / source).exists() for source in cluster["file_mounts"].values())
        assert ServeConfig(**script("ray/plan.py").Plan(cluster).settings).pools
    shared = aws.keys() - {"max_workers", "provider", "available_node_types"}
    assert len(examples) == 3 and all(e[key] == aws[key] for e in examples for key in shared)


def test_hosts_take_a_rank_for_each_gpu_or_their_part_of_those_asked_for():
    pools = dict(prefill=["127.0.0.3"], decode=["127.0.0.3", "127.0.0.4"])
    plan = plan_for(pools=pools, serve={"model": "m", "decode-tensor-parallel": 2})
    config = ServeConfig(**plan.settings)
    assert (config.workers("prefill"), config.decode, config.pool_nodes) == (1, 2, 2)
    assert plan.places(config, "127.0.0.2", gpus=8) == {}
    assert plan.places(config, "127.0.0.3", gpus=8) == dict(prefill=4, decode=4)
    assert plan.places(config, "127.0.0.4", gpus=8) == dict(decode=8)
    assert plan.places(config, "127.0.0.4", gpus=0) == dict(decode=2)


def placed(gpus, pools, **serve):
    """How many GPUs of which hosts each worker gets, as `ray up` would start the hosts."""
    pools = {role: [f"127.0.0.{n}" for n in hosts] for role, hosts in pools.items()}
    plan = plan_for(pools=pools, serve={"model": "m", **serve})
    config = ServeConfig(**plan.settings)
    nodes = {host[-1]: {"GPU": gpus, **plan.places(config, host, gpus)} for host in plan.hosts}
    config, demands, _ = place(config, nodes)
    found = pack(demands, nodes, name_workers({role: config.workers(role) for role in ROLES}))
    return {name: Counter(node for node, _ in set(ranks)) for name, ranks in found.items()}


def test_the_aws_file_gives_each_worker_a_node():
    cluster = cluster_file("cluster-aws.yaml")
    nodes = {name: kind["resources"] for name, kind in cluster["available_node_types"].items()}
    config, demands, warnings = place(
        ServeConfig(**script("ray/plan.py").Plan(cluster).settings), nodes
    )
    located = pack(demands, nodes, name_workers({role: config.workers(role) for role in ROLES}))
    assert located == {f"{role}-0": [(role, gpu) for gpu in range(8)] for role in ROLES}
    assert not warnings


def test_the_cluster_file_follows_placement():
    one, apart = dict(prefill=[2], decode=[2]), dict(prefill=[2], decode=[3, 4])
    assert placed(8, one, tensor_parallel=8) == {"decode-0": {"2": 8}}
    assert placed(8, one, tensor_parallel=4) == {"prefill-0": {"2": 4}, "decode-0": {"2": 4}}
    spanning = placed(8, apart, tensor_parallel=8, decode=1, decode_data_parallel=2)
    assert spanning == {"prefill-0": {"2": 8}, "decode-0": {"3": 8, "4": 8}}
    assert len(placed(4, apart, tensor_parallel=2, decode=3)) == 4
    with pytest.raises(ConfigError, match=r"4 workers do not fit .* --prefill 1 --decode 2;"):
        placed(8, apart, tensor_parallel=8, decode=3)


@pytest.mark.parametrize(
    ("ours", "named"),
    [
        (dict(pools=dict(decode=["127.0.0.9"])), "127.0.0.9 is in the decode pool, but not"),
        (dict(pools=dict(prefill=["127.0.0.3"])), "the decode pool has no host"),
        (dict(pools=dict(decoder=["127.0.0.3"])), "not 'decoder'"),
        (dict(pools={}, serve=dict(model="MODEL")), "name a model"),
        (dict(model="m"), "takes pools and serve"),
    ],
)
def test_a_mistake_in_the_cluster_file_is_named(ours, named):
    with pytest.raises(ConfigError, match=named):
        plan_for(**ours)


def test_the_dashboards_are_current():
    source = script("grafana/generate.py")
    written = {file.name: file.read_text() for file in source.FOLDER.iterdir()}
    assert written == {f"disagg-{n}.json": source.dashboard(n) for n in source.DASHBOARDS}


def metric_names():
    registries = GatewayMetrics().registry, WorkerMetrics().registry
    families = [*fleet_metrics([], {}), *(f for each in registries for f in each.collect())]
    return {family.name + "_total" * (family.type == "counter") for family in families}


def test_every_metric_is_on_a_dashboard():
    source = script("grafana/generate.py")
    queries = "".join(map(source.dashboard, source.DASHBOARDS))
    assert metric_names() == set(re.findall(r"(disagg_\w+?)(?:_bucket|_sum|_count)?{", queries))


def test_the_manual_names_every_metric_and_alert():
    manual = (ROOT / "docs/metrics.md").read_text()
    assert metric_names() == set(re.findall(r"`(disagg_\w+)", manual))
    alerts = re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yaml").read_text())
    assert set(alerts) == set(re.findall(r"`(Disagg\w+)`", manual))
