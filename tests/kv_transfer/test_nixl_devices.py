"""When a rank takes NIXL, and where it lets UCX listen."""

import logging
from types import SimpleNamespace

import psutil
import pytest

from disagg.common.errors import ConfigError
from disagg.kv_transfer.transports import nixl_devices
from disagg.kv_transfer.transports.nixl_devices import choose_devices

HOST, PORTS = "192.0.2.7", ["mlx5_0:1", "mlx5_1:2"]


@pytest.fixture
def choose(tmp_path, monkeypatch, caplog):
    """On a made-up host. Of its adapters, one is down and one is not given to the container."""
    adapters = [("1", "4: ACTIVE"), ("2", "4: ACTIVE"), ("1", "1: DOWN"), ("1", "4: ACTIVE")]
    for number, (port, state) in enumerate(adapters):
        adapter = tmp_path / f"sys/mlx5_{number}"
        (adapter / f"device/infiniband_verbs/uverbs{number}").mkdir(parents=True)
        (adapter / f"ports/{port}").mkdir(parents=True)
        (adapter / f"ports/{port}/state").write_text(state + "\n")
    for number in range(3):
        (tmp_path / f"dev/uverbs{number}").mkdir(parents=True)
    interfaces = {"public": "198.51.100.7", "private": HOST}
    addresses = {name: [SimpleNamespace(address=a)] for name, a in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(nixl_devices, "DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(nixl_devices.log, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, nixl_devices.log.name)

    def run(transport, host=HOST, tls=False, rdma=True, installed=True, asked=""):
        monkeypatch.setattr(nixl_devices, "ADAPTERS", tmp_path / ("sys" if rdma else "none"))
        monkeypatch.setattr(nixl_devices, "is_installed", lambda: installed)
        monkeypatch.setenv("UCX_NET_DEVICES", asked)
        devices = choose_devices(transport, host, tls)
        return devices and devices.names

    return run


@pytest.mark.parametrize(
    ("transport", "given", "names", "logged"),
    [
        ("auto", {}, PORTS, "NIXL, by RDMA on mlx5_0:1, mlx5_1:2"),
        ("auto", dict(tls=True), None, "would leave mutual TLS"),
        ("auto", dict(rdma=False), None, "no active RDMA port"),
        ("auto", dict(installed=False), None, "disagg[nixl]"),
        ("auto", dict(host="127.0.0.1"), None, ""),
        ("auto", dict(asked="private"), None, "UCX_NET_DEVICES names no"),
        ("auto", dict(asked="all"), PORTS, "RDMA"),
        ("auto", dict(asked="mlx5_1:2,public"), PORTS[1:], "RDMA"),
        ("auto", dict(asked="^mlx5_1"), PORTS[:1], "RDMA"),
        ("grpc", {}, None, ""),
        ("nixl", {}, PORTS, "RDMA"),
        ("nixl", dict(tls=True), PORTS, "outside mutual TLS"),
        ("nixl", dict(rdma=False), ["private"], "TCP on private"),
        ("nixl", dict(rdma=False, asked="all"), ["private"], "TCP"),
        ("nixl", dict(asked="private,public"), ["private"], "TCP"),
        ("nixl", dict(host="127.0.0.1"), ["lo"], "TCP on lo"),
    ],
)
def test_the_choice_and_its_reason(choose, caplog, transport, given, names, logged):
    assert choose(transport, **given) == names
    assert logged in caplog.text if logged else not caplog.text


def test_an_interface_where_the_worker_does_not_listen_is_refused(choose):
    with pytest.raises(ConfigError, match="UCX_NET_DEVICES names neither private"):
        choose("nixl", asked="public")
    with pytest.raises(ConfigError, match=r"no network interface has the address 192\.0\.2\.9"):
        choose("nixl", host="192.0.2.9", rdma=False)
