"""The chart, rendered and installed into a real API server. No pod starts there."""

import json
import re
from collections import Counter
from dataclasses import fields, replace
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from disagg.cluster.packing import pack
from disagg.cluster.placement import name_workers, place
from disagg.common.layout import Layout
from disagg.common.settings import ROLE_SETTINGS, ROLES, EngineConfig, ServeConfig, SidecarConfig
from disagg.common.settings_base import choices
from tests.deploy.test_files import cluster_file, script
from tests.planner.measured import glm_5, glm_flash, sliced
from tests.support.dry_run import dry_run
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
    values += "ingress.enabled=true", "ingress.host=llm.example", "ingress.tlsSecret=llm"
    values += "tls.gatewaySecret=outer", "tls.clusterSecret=inner"
    sizes = "prefill.replicas=2", "decode.replicas=3", "decode.tensorParallel=4"
    assert "helm test" in install(cluster, accelerator, *values, *sizes)
    cluster("kubectl", "label", "ns", accelerator, "pod-security.kubernetes.io/enforce=restricted")
    kinds = "raycluster,service,networkpolicy,podmonitor,prometheusrule,secret,configmap"
    kinds += ",deployment,poddisruptionbudget,ingress,persistentvolumeclaim"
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
    gateway = stored["Deployment", "disagg-gateway"]["spec"]["template"]
    selector = stored["Service", "disagg"]["spec"]["selector"]
    budget = stored["PodDisruptionBudget", "disagg-gateway"]["spec"]
    assert budget["selector"]["matchLabels"] == selector
    for pod in (*pods.values(), gateway, test, example):
        assert (selector.items() <= pod["metadata"]["labels"].items()) == (pod is gateway)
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
        ("ingress.enabled=true", "name the ingress's host"),
        ("accelerator=tpu", "nvidia"),
        ("settings.pagesize=16", "pagesize"),
        ("settings.page_size=48", "page_size"),
        ("settings.http_port=1", "http_port"),
        ("decode.settings.page_size=16", "page_size"),
        ("prefill.settings.chunk_size=0", "/prefill/settings/chunk_size"),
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
    assert tuple(schema["definitions"]["roleSettings"]["propertyNames"]["enum"]) == ROLE_SETTINGS
    objects = rendered("model=m", "settings.cache_tokens=2000000", "settings.max_queue=0")
    assert objects["RayCluster", "disagg"]["spec"]["rayVersion"][:4] == metadata.version("ray")[:4]
    for name, text in objects["ConfigMap", "disagg"]["data"].items():
        (tmp_path / name).write_text(text)
    assert ServeConfig.load(tmp_path / "serve.yaml", {}).cache_tokens == 2_000_000
    assert SidecarConfig.load(tmp_path / "gateway.yaml", {"controller": "a:1"}).max_queue == 0


def placed(objects, folder):
    """The chart's settings, and each worker's ranks by pod."""
    nodes = {}
    for group in objects["RayCluster", "disagg"]["spec"]["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        gpus, others = re.search(r"-gpus=(\d+) --resources='(.*)'", container["args"][0]).groups()
        assert container["resources"]["limits"]["nvidia.com/gpu"] == int(gpus)
        for n in range(group["replicas"] * group["numOfHosts"]):
            nodes[f"{group['groupName']}-{n}"] = {"GPU": int(gpus), **json.loads(others)}
    (folder / "serve.yaml").write_text(objects["ConfigMap", "disagg"]["data"]["serve.yaml"])
    config = ServeConfig.load(folder / "serve.yaml", dict(pools=True, ray_address="auto"))
    return config, ranks_by_node(config, nodes)


def ranks_by_node(config, nodes):
    """Placement must use every GPU."""
    workers = name_workers({role: config.workers(role) for role in ROLES})
    located = pack(place(config, nodes).demands, nodes, workers)
    every = [(pod, n) for pod, node in nodes.items() for n in range(node["GPU"])]
    assert sorted(rank for ranks in located.values() for rank in ranks) == sorted(every)
    return {name: list(Counter(pod for pod, _ in r).values()) for name, r in located.items()}


@pytest.mark.parametrize(
    ("node", "tensor", "data", "pods"),
    [
        (16, 4, 4, [16]),
        (8, 4, 4, [8, 8]),
        (8, 16, 1, [8, 8]),
        (8, 4, 3, [4, 4, 4]),
        (6, 8, 1, [4, 4]),
        (8, 1, 12, [6, 6]),
    ],
)
def test_a_worker_is_cut_into_pods_as_placement_cuts_it(tmp_path, node, tensor, data, pods):
    prefill = "prefill.replicas=2", "prefill.tensorParallel=2", "prefill.pipelineParallel=2"
    decode = f"tensorParallel={tensor}", f"dataParallel={data}", "expertParallel=true", "replicas=2"
    objects = rendered("model=m", f"gpusPerNode={node}", *prefill, *(f"decode.{v}" for v in decode))
    config, workers = placed(objects, tmp_path)
    assert [config.layout(role) for role in ROLES] == [
        Layout(tensor=2, pipeline=2),
        Layout(tensor=tensor, data=data, expert=True),
    ]
    assert workers == {"prefill-0": [4], "prefill-1": [4], "decode-0": pods, "decode-1": pods}


@pytest.mark.parametrize(
    ("example", "document", "pods"),
    [
        ("kimi-linear-2", lambda: sliced("kimi-slice", num_hidden_layers=27), [1]),
        ("glm-5.3-flash-16", glm_flash, [8]),
        ("glm-5-32", glm_5, [8, 8]),
    ],
)
def test_an_example_holds_an_agents_conversation(tmp_path, example, document, pods):
    objects = rendered(file=CHART.parent / "examples" / f"{example}.yaml")
    config, workers = placed(objects, tmp_path)
    assert workers == {"prefill-0": pods, "decode-0": pods}

    # The file of the same name for `ray up` starts the same fleet.
    cluster = cluster_file(f"ray/examples/{example}.yaml")
    own = ServeConfig(**script("ray/plan.py").Plan(cluster).settings)
    nodes = {
        f"{name}-{n}": kind["resources"]
        for name, kind in cluster["available_node_types"].items()
        for n in range(kind.get("min_workers", 0))
    }
    assert ranks_by_node(own, nodes) == workers
    assert [own.layout(role) for role in ROLES] == [config.layout(role) for role in ROLES]
    assert all(getattr(own, f.name) == getattr(config, f.name) for f in fields(EngineConfig))

    (tmp_path / "config.json").write_text(json.dumps(document()))
    config = replace(config, model=str(tmp_path))
    assert dry_run(config, gpu_type="H100", request_tokens=115_000)


def test_volumes_variables_and_devices_reach_the_pods(cluster, tmp_path):
    volume, mount = dict(name="prefixes", emptyDir={}), dict(name="prefixes", mountPath="/mnt/kv")
    variable, devices = dict(name="NCCL_DEBUG", value="INFO"), {"rdma/ib": 1}
    decode = dict(tensorParallel=16, env=[variable], resources=dict(limits=devices))
    values = dict(extraVolumes=[volume], extraVolumeMounts=[mount], serviceAccountName="reader")
    (file := tmp_path / "values.yaml").write_text(json.dumps(values | dict(decode=decode)))
    cluster("kubectl", "create", "namespace", "extras")
    cluster("kubectl", "create", "serviceaccount", "reader", "-n", "extras")
    cluster("helm", "install", "disagg", CHART, "-n", "extras", "--set", "model=m", "-f", file)
    stored = cluster.get("raycluster/disagg", "-n", "extras")
    assert [group["numOfHosts"] for group in stored["spec"]["workerGroupSpecs"]] == [1, 2]
    for role, pod in pod_templates(stored).items():
        spec, ray = pod["spec"], pod["spec"]["containers"][0]
        assert spec["serviceAccountName"] == "reader"
        assert volume in spec["volumes"] and mount in ray["volumeMounts"]
        has_devices = devices.items() <= ray["resources"].get("limits", {}).items()
        assert (variable in ray["env"]) == has_devices == (role == "decode")
        admit(cluster, "extras", pod)


def test_rays_store_is_kept_exactly_as_long_as_the_pods_are():
    def store(*values):
        objects = rendered("model=m", *values)
        (ray,) = pod_templates(objects["RayCluster", "disagg"])["head"]["spec"]["containers"]
        path = {each["name"]: each.get("value") for each in ray["env"]}.get("RAY_gcs_storage_path")
        claimed = ("PersistentVolumeClaim", "disagg-head") in objects
        assert bool(path) == claimed == ("--fleet-name" in ray["args"][0])
        return path

    first = store()
    assert store("decode.replicas=5", "gateway.replicas=3", "tls.gatewaySecret=a") == first
    for value in ("image.tag=v2", "prefill.settings.max_seqs=1", "head.resources.requests.cpu=2"):
        assert store(value) != first
    assert not store("head.storage.enabled=false")


def test_ray_soon_notices_a_dead_connection_on_every_pod():
    pods = pod_templates(rendered("model=m")["RayCluster", "disagg"])
    keepalive = {"name": "RAY_grpc_client_keepalive_time_ms", "value": "20000"}
    found = {role for role, pod in pods.items() if keepalive in pod["spec"]["containers"][0]["env"]}
    assert found == {"head", "prefill", "decode"}


def test_gateways_go_where_the_head_does_unless_told_otherwise():
    for own, pool in (((), "system"), (("gateway.nodeSelector.pool=edge",), "edge")):
        objects = rendered("model=m", "head.nodeSelector.pool=system", *own)
        pod = objects["Deployment", "disagg-gateway"]["spec"]["template"]
        assert pod["spec"]["nodeSelector"] == {"pool": pool}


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
    fleet.append(objects["Deployment", "disagg-gateway"]["spec"]["template"])
    assert all(matches(policy, pod) for pod in fleet)
    assert all(any(matches(peer, pod) for peer in inner) for pod in (*fleet, example))
    assert not any(matches(peer, objects["Pod", "disagg-test"]) for peer in inner)
