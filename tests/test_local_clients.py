"""Clients on a service's own host: proxies, and the shared cluster secret."""

import asyncio
import os
import socket
import subprocess
import sys

import pytest

from disagg.client import Client, RequestError
from disagg.common.errors import DisaggError
from disagg.common.loopback import local_host
from disagg.launcher.admin_client import GatewayHttp
from disagg.launcher.local_secret import ANY_HOST, own_secret, shared_with_this_user


def test_loopback_is_known_in_every_spelling():
    for address in (
        "127.0.0.1:1", "localhost:1", "LOCALHOST.", "http://localhost/v1", "dns:///localhost:1",
        "ipv4:127.0.0.1:1", "0.0.0.0:1", "[::ffff:127.0.0.1]:1", "https://a.localhost:1",
    ):  # fmt: skip
        assert local_host(address) == "127.0.0.1", address
    assert local_host("127.0.0.2:1") == "127.0.0.2" and local_host("[::1]:1") == "::1"
    for address in ("192.0.2.1:1", "localhost.example:1", "http://localhost@a.example", "[", ""):
        assert local_host(address) is None, address


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_no_client_sends_loopback_to_a_proxy(monkeypatch, host):
    with socket.create_server(("127.0.0.1", 0)) as proxy, socket.socket() as closed:
        closed.bind((host, 0))
        address = f"{host}:{closed.getsockname()[1]}"
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with Client(address) as client, pytest.raises(RequestError, match="refused"):
            client.model_info(timeout=5)
        with pytest.raises(DisaggError, match="refused"):
            GatewayHttp(address, None).metrics()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_services_with_one_port_number_each_have_their_own_secret():
    async def run():
        async with (
            shared_with_this_user("first", {"127.0.0.1:1"}),
            shared_with_this_user("second", {"127.0.0.2:1", f"{ANY_HOST}:2", "unix:/a/../b"}),
        ):
            asked = "localhost:1", "http://127.0.0.2:1", "127.0.0.3:2", "unix:/b"
            others = "127.0.0.3:1", "192.0.2.1:2"
            return [await asyncio.to_thread(own_secret, each) for each in (*asked, *others)]

    assert asyncio.run(run()) == ["first", "second", "second", "second", None, None]
    assert own_secret("localhost:1") is None


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_another_user_is_not_told_the_secret():
    program = (
        "import os, socket, sys; from disagg.launcher.local_secret import _name; "
        "name = _name('127.0.0.1:1'); os.seteuid(int(sys.argv[1])); "
        "s = socket.socket(socket.AF_UNIX); s.connect(name); print(s.recv(99).decode(), end='')"
    )

    async def told(user):
        async with shared_with_this_user("secret", {"127.0.0.1:1"}):
            command = [sys.executable, "-c", program, str(user)]
            return await asyncio.to_thread(subprocess.check_output, command)

    assert [asyncio.run(told(user)) for user in (0, 12345)] == [b"secret", b""]
