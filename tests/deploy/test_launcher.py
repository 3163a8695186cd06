"""How the head's launcher waits for its service, with a stand-in for the gateway's answers."""

import importlib
import json
import sys

import psutil
import pytest

from disagg.common.errors import ConfigError
from disagg.common.settings import ServeConfig
from tests.support.hosts import ROOT


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.syspath_prepend(ROOT / "deploy/ray")
    service = importlib.import_module("service")
    (service.HOME / "venv").mkdir(parents=True)
    (service.HOME / "venv/installed").touch()
    service.LOG.touch()
    yield service
    del sys.modules["service"], sys.modules["plan"]


def test_a_resize_waits_only_for_the_roles_that_the_file_changes(launcher, tmp_path, monkeypatch):
    """`disagg scale`, or the autoscaler, has the last word on the others."""
    sizes = []

    def up(*answers, **serve):
        provider = {"disagg": {"serve": {"model": "m", **serve}}}
        (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps({"provider": provider}))
        sizes.extend(answers)
        launcher.start()
        assert not sizes

    def status(config):
        prefill, decode, settled = sizes.pop(0)
        return dict(workers=[{}], settled=settled, wanted=dict(prefill=prefill, decode=decode))

    monkeypatch.setattr(launcher, "_status", status)
    monkeypatch.setattr(launcher, "stop_service", pytest.fail)
    monkeypatch.setattr(launcher, "_detach", lambda mark: psutil.Process())
    up((1, 1, True))
    monkeypatch.setattr(launcher, "stamp", lambda facts: psutil.Process().cmdline()[-1])
    monkeypatch.setattr(launcher, "_supervisor", psutil.Process)
    up((3, 1, True), (3, 2, False), (3, 2, True), decode=2)


def test_a_port_that_nobody_could_find_is_refused(launcher):
    with pytest.raises(ConfigError, match="http_port cannot be 0"):
        launcher.Plan({"provider": {"disagg": {"serve": {"model": "m", "http-port": 0}}}})


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        (dict(host="0.0.0.0"), "http://127.0.0.1:8000"),
        (dict(host="::"), "http://[::1]:8000"),
        (dict(http_socket="/run/disagg/http"), "unix:/run/disagg/http"),
    ],
)
def test_the_service_is_asked_where_it_listens(launcher, tmp_path, monkeypatch, settings, url):
    (tmp_path / "secret").write_text("s" * 32)
    monkeypatch.setattr(launcher.GatewayHttp, "ask", lambda gateway, route, key: gateway.url)
    config = ServeConfig("m", cluster_secret_file=str(tmp_path / "secret"), **settings)
    assert launcher._status(config) == url
