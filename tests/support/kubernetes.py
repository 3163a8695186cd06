"""Helm, and a real API server with no node behind it."""

import contextlib
import json
import os
import subprocess

import yaml

from tests.support.hosts import ROOT, running
from tests.support.service import wait_for

CHART = ROOT / "deploy/helm/disagg"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def sets(values):
    return [part for value in values for part in ("--set", value)]


def rendered(*values, file=None):
    """The objects of a release named disagg, by kind and name."""
    result = run(
        "helm", "template", "disagg", CHART, *sets(values), *(["-f", file] if file else [])
    )
    assert result.returncode == 0, result.stderr
    found = filter(None, yaml.safe_load_all(result.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def pod_templates(cluster):
    spec = cluster["spec"]
    workers = {group["groupName"]: group["template"] for group in spec["workerGroupSpecs"]}
    return {"head": spec["headGroupSpec"]["template"], **workers}


class ApiServer:
    def __init__(self, folder):
        self._environment = os.environ | dict(KUBECONFIG=str(folder / "config"), HOME=str(folder))

    def attempt(self, *command, **options):
        return run(*command, env=self._environment, **options)

    def __call__(self, *command, **options):
        result = self.attempt(*command, **options)
        assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
        return result.stdout

    def get(self, *what):
        return json.loads(self("kubectl", "get", "-o", "json", *what))


@contextlib.contextmanager
def api_server(folder):
    """On the usual ports, so in a network of its own."""
    run("openssl", "genrsa", "-out", folder / "accounts.key", 2048, check=True)
    (folder / "tokens.csv").write_text("token,admin,1,system:masters\n")
    server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "here", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": "token"}}],
        "contexts": [{"name": "here", "context": {"cluster": "here", "user": "admin"}}],
        "current-context": "here",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(yaml.safe_dump(config))
    flags = """--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certificates
        --token-auth-file=tokens.csv --authorization-mode=RBAC
        --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://localhost
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
        --disable-admission-plugins=ServiceAccount"""
    urls = [f"--{kind}-client-urls=http://127.0.0.1:2379" for kind in ("listen", "advertise")]
    with (
        running(["etcd", "--unsafe-no-fsync", *urls], folder / "etcd.log", cwd=folder),
        running(["kube-apiserver", *flags.split()], folder / "api.log", cwd=folder),
    ):
        cluster = ApiServer(folder)
        wait_for(lambda: cluster.attempt("kubectl", "get", "--raw", "/readyz").returncode == 0)
        yield cluster
