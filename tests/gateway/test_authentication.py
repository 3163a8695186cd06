"""API keys, TLS, the cluster secret and mutual TLS."""

import asyncio
import re
import ssl
from dataclasses import replace
from pathlib import Path

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from disagg.client import AsyncClient, RequestError
from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials, TlsFiles
from disagg.common.errors import ConfigError
from disagg.common.settings import ServeConfig
from disagg.gateway.api.authentication import Authentication
from disagg.gateway.chat.formats.conversation import ChatError
from disagg.gateway.chat.renderer import renderer_for
from disagg.v1 import inference_pb2, worker_pb2
from disagg.v1.worker_pb2_grpc import WorkerStub
from tests.support.certificates import cluster_tls, issue
from tests.support.fleet import get, local_fleet, on_a_loop

Code = grpc.StatusCode


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def auth(**settings):
    return Authentication.read(ServeConfig("model", **settings))


@on_a_loop
async def test_api_keys(checkpoint, tmp_path):
    (tmp_path / "keys").write_text("\ufeff# the team\r\n\r\nfrom-a-file \r\n", newline="")
    settings = dict(api_key=("first", "second"), api_key_file=str(tmp_path / "keys"))
    async with local_fleet(checkpoint("llama"), **settings) as fleet:
        address = fleet.gateway.grpc_address
        for key in ("first", "second", "from-a-file"):
            async with AsyncClient(address, api_key=key) as client:
                assert len((await client.generate([1], max_tokens=2)).token_ids) == 2
                assert (await client.model_info()).name == "tiny"
            assert (await get(fleet, "status", headers=bearer(key)))[0] == 200
        for key in (None, "firs", "first2", "FIRST", "#"):
            async with AsyncClient(address, api_key=key) as client:
                for call in (client.generate([1]), client.model_info()):
                    with pytest.raises(RequestError, match="API key") as raised:
                        await call
                    assert raised.value.code == Code.UNAUTHENTICATED
            assert (await get(fleet, "status", headers=bearer(key) if key else {}))[0] == 401

        routes = ("health", "ready", "metrics", "no-such-route")
        assert [(await get(fleet, route))[0] for route in routes] == [200, 200, 200, 401]
        async with grpc.aio.insecure_channel(address) as channel:
            await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            reflect = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
            assert await channel.stream_stream(reflect)().code() == Code.UNAUTHENTICATED


@pytest.mark.parametrize("api_key", [(), ("a-users-key",)], ids=["open", "with keys"])
@on_a_loop
async def test_only_the_cluster_secret_changes_the_fleet(checkpoint, api_key):
    async with (
        local_fleet(checkpoint("llama"), api_key=api_key) as fleet,
        aiohttp.ClientSession(fleet.gateway.http_url) as session,
    ):
        for route in ("/scale", "/restart"):
            for headers in ({}, bearer(""), bearer("a-users-key")):
                assert (
                    await session.post(route, json={"decode": 2}, headers=headers)
                ).status == 401
        for body, status, named in [
            ("{", 400, "JSON object"),
            ('{"decoders": 2}', 400, "JSON object"),
            ('{"decode": 0}', 400, "decode must be a whole number from 1 to 1024"),
            ('{"prefill": true}', 400, "prefill must be a whole number from 0"),
            ('{"prefill": 2}', 503, "the controller does not answer"),
        ]:
            response = await session.post(
                "/scale", data=body, headers=bearer(fleet.credentials.secret)
            )
            assert response.status == status and named in await response.text()


@on_a_loop
async def test_tls_on_both_ports(checkpoint, tmp_path):
    cert, key, ca = issue(tmp_path, "public", "IP:127.0.0.1")
    async with local_fleet(checkpoint("llama"), tls_cert=cert, tls_key=key) as fleet:
        async with AsyncClient(fleet.gateway.grpc_address, tls=ca) as client:
            assert len((await client.generate([1], max_tokens=2)).token_ids) == 2
        assert (await get(fleet, "ready", ssl=ssl.create_default_context(cafile=ca)))[0] == 200
        for tls in (False, True):  # in the clear, and not trusting this authority
            async with AsyncClient(fleet.gateway.grpc_address, tls=tls) as client:
                with pytest.raises(RequestError, match="UNAVAILABLE"):
                    await client.model_info()


@on_a_loop
async def test_every_method_of_a_worker_needs_the_secret(checkpoint):
    services = worker_pb2.DESCRIPTOR.services_by_name.values()
    methods = [f"/{s.full_name}/{method.name}" for s in services for method in s.methods]
    async with local_fleet(checkpoint("llama")) as fleet:
        for member in fleet.members.values():
            async with grpc.aio.insecure_channel(member.endpoint.address) as channel:
                for method in methods:
                    for metadata in (
                        (),
                        (("authorization", f"Bearer {ClusterCredentials().secret}"),),
                    ):
                        call = channel.unary_stream(method)(b"", metadata=metadata)
                        assert await call.code() == Code.UNAUTHENTICATED


@on_a_loop
async def test_mutual_tls_turns_away_a_caller_who_has_only_the_secret(checkpoint, tmp_path):
    ours, theirs = issue(tmp_path, "ours"), issue(tmp_path, "theirs")
    async with local_fleet(checkpoint("llama"), **cluster_tls(ours)) as fleet:
        assert (await fleet.client.generate([1, 2], max_tokens=2)).usage.transferred_tokens == 2
        address, asked = fleet.members["decode"].endpoint.address, worker_pb2.GetStatusRequest()
        foreign = TlsFiles(*map(Path, (*theirs[:2], ours[2])))
        for tls in (None, foreign):
            channel = rpc.Channel(address, replace(fleet.credentials, tls=tls))
            assert await WorkerStub(channel).GetStatus(asked).code() == Code.UNAVAILABLE
            await channel.close()
        anonymous = grpc.ssl_channel_credentials(Path(ours[2]).read_bytes())
        named = [("grpc.ssl_target_name_override", "disagg")]
        async with grpc.aio.secure_channel(address, anonymous, named) as channel:
            assert await WorkerStub(channel).GetStatus(asked).code() == Code.UNAVAILABLE


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_beyond_loopback_needs_a_key_or_the_flag(host):
    """Nothing is bound here."""
    with pytest.raises(ConfigError, match=r"--api-key.*--allow-unauthenticated"):
        auth(host=host)
    assert auth(host=host, allow_unauthenticated=True).api.accepts("")
    assert not auth(host=host, api_key=("key",), allow_unauthenticated=True).api.accepts("")


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_needs_neither(host):
    assert auth(host=host).api.accepts("")


def test_bad_keys_and_certificates_are_named_and_never_quoted(tmp_path):
    def file(content):
        (path := tmp_path / f"file{len(list(tmp_path.iterdir()))}").write_text(content)
        return str(path)

    ours, theirs = issue(tmp_path, "ours"), issue(tmp_path, "theirs", "DNS:elsewhere")
    cases = [
        (dict(api_key=("",)), "--api-key is empty"),
        (dict(api_key=("hush hush",)), "--api-key: a key is"),
        (dict(api_key_file=file("# none yet\n")), "holds no key"),
        (dict(api_key_file=file("fine\nhushé\n")), "line 2: a key is"),
        (dict(api_key_file=str(tmp_path / "absent")), "cannot read .*absent"),
        (dict(cluster_secret_file=file("hush\n")), "at least 16 characters"),
        (dict(tls_cert=ours[0]), "give all of --tls-cert, --tls-key"),
        (dict(tls_cert=ours[0], tls_key=theirs[1]), "not a PEM certificate and its key"),
        (dict(tls_cert=ours[0], tls_key=str(tmp_path / "absent")), "cannot read .*absent"),
        (cluster_tls((*ours[:2], None)), "give all of .* --cluster-tls-ca"),
        (cluster_tls((*ours[:2], file("hush"))), "holds no PEM certificate"),
        (cluster_tls((*ours[:2], theirs[2])), "must be signed by .* issuer"),
        (cluster_tls(theirs), "for the DNS name 'disagg'.* mismatch"),
    ]
    for settings, named in cases:
        with pytest.raises(ConfigError, match=named) as raised:
            auth(**settings)
        assert "hush" not in str(raised.value)
    assert "hush" not in repr((ServeConfig("m", api_key=("hush",)), ClusterCredentials("hush")))


@on_a_loop
async def test_a_malformed_http_request_is_not_logged(checkpoint, caplog):
    async with local_fleet(checkpoint("llama")) as fleet:
        reader, writer = await asyncio.open_connection(*fleet.gateway.http_sockets[0])
        writer.write(b"GET /status HTTP/1.1\r\nAuthorization: Bearer hush\x01\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
    assert "hush" not in caplog.text


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__['json'].dumps(1) }}",
        "{{ messages.append(1) }}",
        "{% include 'config.json' %}",
        "{{ range(10 ** 9) | list }}",
        "{{ 1 / 0 }}",
    ],
)
def test_chat_templates_run_in_a_sandbox(tmp_path, template):
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(ChatError, match="the chat template failed"):
        renderer_for("llama", tmp_path, None)([{"role": "user", "content": "hi"}])


def test_a_client_can_name_no_peer_and_nothing_is_unpickled(pytestconfig):
    def names(message):
        for field in message.fields:
            yield field.name
            yield from names(field.message_type) if field.message_type else ()

    fields = " ".join(names(inference_pb2.GenerateRequest.DESCRIPTOR))
    assert "temperature" in fields and not re.search("address|host|port|url|peer", fields)
    sources = [path.read_text() for path in (pytestconfig.rootpath / "disagg").rglob("*.py")]
    loaders = r"(import|from) (\w*pickle|marshal|dill)|torch\.load\(|yaml\.(unsafe_)?load\("
    assert sources and not any(re.search(loaders, source) for source in sources)
