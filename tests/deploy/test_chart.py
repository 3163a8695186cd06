"""The chart, rendered and installed into a real API server. No pod starts there."""

import json
import re
from dataclasses import fields
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from disagg.cluster.packing import pack
from disagg.cluster.placement import name_workers, place
from disagg.common.settings import ROLES, ServeConfig, SidecarConfig
from disagg.common.settings_base import choices
from tests.support.hosts import ROOT, needs, needs_isolation
from tests.support.kubernetes import CHART, api_server, pod_templates, rendered, run, sets
from tests.support.service import wait_for

pytestmark = pytest.mark.deploy


@pytest.fixture(autouse=True)
def helm():
    needs("helm")


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory):
    needs("etcd", "kube-apiserver", "kubectl")
    needs_isolation()
    if not (crds := request.config.getoption("--crds")):
        pytest.skip("name a folder with the CRDs of KubeRay and Prometheus Operator: CRDS=FOLDER")
    with api_server(tmp_path_factory.mktemp("api")) as cluster:
        for file in Path(crds).glob("*.yaml"):
            cluster.attempt("kubectl", "apply", "--server-side", "-f", file).check_returncode()
        established = "kubectl", "wait", "--for=condition=Established", "crd", "--all"
        wait_for(lambda: cluster.attempt(*established).returncode == 0)  # it fails with no status
        yield cluster


def install(cluster, namespace, *values):
    if cluster.attempt("kubectl", "get", "namespace", namespace).returncode:
        cluster("kubectl", "create", "namespace", namespace)
    return cluster("helm", "upgrade", "--install", "disagg", CHART, "-n", namespace, *sets(values))


def admit(cluster, namespace, pod):
    strictly = "--dry-run=server", "--validate=strict"
    pod = {"apiVersion": "v1", "kind": "Pod", **pod}
    pod["metadata"]["name"] = "pod"
    cluster("kubectl", "create", "-n", namespace, *strictly, "-f", "-", input=json.dumps(pod))


@pytest.mark.parametrize("accelerator", ["nvidia", "amd", "cpu"])
def test_it_installs_and_its_pods_meet_the_restricted_standard(cluster, accelerator):
    values = "model=org/name", f"accelerator={accelerator}", "secrets.hubToken.value=hf_x"
    sizes = "prefill.replicas=2", "decode.replicas=3", "decode.tensorParallel=4"
    assert "helm test" in install(cluster, accelerator, *values, *sizes)
    cluster("kubectl", "label", "ns", accelerator, "pod-security.kubernetes.io/enforce=restricted")
    kinds = "raycluster,service,networkpolicy,podmonitor,prometheusrule,secret,configmap"
    found = cluster.get(kinds, "-n", accelerator, "-l", "app.kubernetes.io/name=disagg")["items"]
    assert {each["kind"].lower() for each in found} == set(kinds.split(","))
    stored = {(each["kind"], each["metadata"]["name"]): each for each in found}

    groups = stored["RayCluster", "disagg"]["spec"]["workerGroupSpecs"]
    assert {group["groupName"]: group["replicas"] for group in groups} == dict(prefill=2, decode=3)
    pods = pod_templates(stored["RayCluster", "disagg"])
    limits = pods["decode"]["spec"]["containers"][0]["resources"].get("limits")
    assert limits == (None if accelerator == "cpu" else {f"{accelerator}.com/gpu": 4})
    test = rendered(*values)["Pod", "disagg-test"]
    example = yaml.safe_load((ROOT / "deploy/sidecar-pod.yaml").read_text())
    for pod in (*pods.values(), test, example):
        admit(cluster, accelerator, pod)

    rules = stored["PrometheusRule", "disagg"]["spec"]["groups"][0]["rules"]
    (job,) = stored["PodMonitor", "disagg"]["spec"]["podMetricsEndpoints"][0]["relabelings"]
    assert rules and all(f'job="{job["replacement"]}"' in rule["expr"] for rule in rules)
    dashboards = stored["ConfigMap", "disagg-dashboards"]["data"]
    assert len([json.loads(text)["panels"] for text in dashboards.values()]) == 5


def test_an_upgrade_keeps_the_keys_and_a_resize_keeps_the_pods(cluster):
    def state(*values):
        install(cluster, "upgraded", "model=m", *values)
        pods = pod_templates(cluster.get("raycluster/disagg", "-n", "upgraded"))
        return cluster.get("secret/disagg-keys", "-n", "upgraded")["data"], pods

    keys, pods = state()
    assert set(keys) == {"api-key", "cluster-secret"} and len(set(keys.values())) == 2
    assert state("decode.replicas=5", "prefill.replicas=0") == (keys, pods)
    same_keys, other_pods = state("settings.page_size=32")
    assert same_keys == keys and other_pods["head"] != pods["head"]
    cluster("helm", "uninstall", "disagg", "-n", "upgraded")
    assert not cluster.get("raycluster,service", "-n", "upgraded")["items"]


def test_the_api_server_would_notice_a_misspelt_field(cluster):
    values = sets(["model=m", "securityContext.readOnlyRoot=true"])
    result = cluster.attempt("helm", "install", "misspelt", CHART, *values)
    assert result.returncode and "readOnlyRoot" in result.stderr


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("model=", "name a model"),
        ("decode.replicas=0", "/decode/replicas"),
        ("prefill.replica=2", "replica"),
        ("decode.tensorParallel=8,decode.dataParallel=2", "decode worker has 16 ranks"),
        ("prefill.tensorParallel=8,gpusPerNode=4", "a node has 4 GPUs"),
        ("accelerator=tpu", "nvidia"),
        ("settings.pagesize=16", "pagesize"),
        ("settings.page_size=48", "page_size"),
        ("settings.http_port=1", "http_port"),
        ("secrets.clusterSecret.value=short", "at least 16"),
        ("secrets.apiKey.value=a,secrets.apiKey.existingSecret=b", "not both"),
        ("modelCache.hostPath=/a,modelCache.existingClaim=b", "not both"),
    ],
)
def test_a_wrong_value_is_named(value, named):
    result = run("helm", "template", CHART, *sets(["model=m", value]))
    assert result.returncode and named in result.stderr


def test_the_chart_agrees_with_the_code(tmp_path):
    assert run("helm", "lint", "--strict", CHART, "--set", "model=m").returncode == 0
    schema = json.loads((CHART / "values.schema.json").read_text())
    settings = schema["properties"]["settings"]["properties"]
    assert set(settings) <= {field.name for field in fields(ServeConfig)}
    for field in fields(ServeConfig):
        if field.name in settings and choices(field.type):
            assert settings[field.name]["enum"] == choices(field.type)
    objects = rendered("model=m", "settings.cache_tokens=2000000", "settings.max_queue=0")
    assert objects["RayCluster", "disagg"]["spec"]["rayVersion"][:4] == metadata.version("ray")[:4]
    for name, text in objects["ConfigMap", "disagg"]["data"].items():
        (tmp_path / name).write_text(text)
    assert ServeConfig.load(tmp_path / "serve.yaml", {}).cache_tokens == 2_000_000
    assert SidecarConfig.load(tmp_path / "gateway.yaml", {"controller": "a:1"}).max_queue == 0


def test_placement_gives_each_worker_a_pod_of_its_own(tmp_path):
    prefill = "prefill.replicas=2", "prefill.tensorParallel=2", "prefill.pipelineParallel=2"
    decode = "decode.tensorParallel=4", "decode.dataParallel=4", "decode.expertParallel=true"
    objects, nodes = rendered("model=m", "gpusPerNode=16", *prefill, *decode), {}
    for group in objects["RayCluster", "disagg"]["spec"]["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        gpus, others = re.search(r"-gpus=(\d+) --resources='(.*)'", container["args"][0]).groups()
        assert container["resources"]["limits"] == {"nvidia.com/gpu": int(gpus)}
        for n in range(group["replicas"]):
            nodes[f"{group['groupName']}-{n}"] = {"GPU": int(gpus), **json.loads(others)}
    (tmp_path / "serve.yaml").write_text(objects["ConfigMap", "disagg"]["data"]["serve.yaml"])
    config = ServeConfig.load(tmp_path / "serve.yaml", dict(pools=True, ray_address="auto"))
    assert [str(config.layout(role)) for role in ROLES] == ["TP2 x PP2", "DP4 x TP4 + EP"]
    located = pack(place(config, nodes).demands, nodes, name_workers(dict(prefill=2, decode=1)))
    assert located == {pod: [(pod, n) for n in range(node["GPU"])] for pod, node in nodes.items()}


def test_secrets_of_your_own_are_used_and_never_copied():
    own = [
        f"secrets.{name}.existingSecret=mine" for name in ("apiKey", "clusterSecret", "hubToken")
    ]
    objects = rendered("model=m", *own)
    assert "Secret" not in {kind for kind, _ in objects}
    assert "disagg-keys" not in json.dumps(list(objects.values()))
    for pod in pod_templates(objects["RayCluster", "disagg"]).values():
        variables = {each["name"]: each for each in pod["spec"]["containers"][0]["env"]}
        assert variables["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["name"] == "mine"


def test_only_the_fleet_and_its_sidecars_reach_every_port():
    objects = rendered("model=m", "networkPolicy.scrapers=null", "networkPolicy.clients=null")
    policy = objects["NetworkPolicy", "disagg"]["spec"]
    assert all(rule["from"] for rule in policy["ingress"])
    (inner,) = [rule["from"] for rule in policy["ingress"] if "ports" not in rule]
    example = yaml.safe_load((ROOT / "deploy/sidecar-pod.yaml").read_text())

    def matches(selector, pod):
        return selector["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()

    fleet = list(pod_templates(objects["RayCluster", "disagg"]).values())
    assert all(matches(policy, pod) for pod in fleet)
    assert all(any(matches(peer, pod) for peer in inner) for pod in (*fleet, example))
    assert not any(matches(peer, objects["Pod", "disagg-test"]) for peer in inner)
