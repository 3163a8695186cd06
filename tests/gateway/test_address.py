"""Every command takes the gateway's HTTP address."""

import asyncio

import pytest
from typer.testing import CliRunner

from disagg.cli.main import app
from tests.support.certificates import issue
from tests.support.fleet import local_fleet, on_a_loop

GENERATE = "generate --tokens 1,2,3 --temperature 0 --max-tokens 3"


async def run(line, address):
    return await asyncio.to_thread(CliRunner().invoke, app, [*line.split(), "--address", address])


@pytest.mark.parametrize("sockets", [(), ("grpc",), ("http",), ("grpc", "http")])
@on_a_loop
async def test_one_address_serves_every_command(checkpoint, tmp_path, sockets):
    settings = {f"{kind}_socket": str(tmp_path / f"{kind} é") for kind in sockets}
    async with local_fleet(checkpoint("llama"), **settings) as fleet:
        gateway = fleet.gateway
        expected = await fleet.client.generate([1, 2, 3], temperature=0, max_tokens=3)
        forms = {gateway.http_address, gateway.http_url + "/v1" * ("http" not in sockets)}
        for address in (*forms, gateway.grpc_address):
            result = await run(GENERATE, address)
            assert list(map(int, result.stdout.split())) == expected.token_ids, result.exception
        for address in forms:
            assert "decode" in (await run("status", address)).stdout
        bench = "bench --requests 2 --input-tokens 70 --output-tokens 3"
        assert "prefill workers for each" in (await run(bench, gateway.http_address)).stdout
        refusal = (await run("status", gateway.grpc_address)).exception
        assert "give its HTTP address" in str(refusal)


@on_a_loop
async def test_tls_and_a_key_carry_over_to_grpc(checkpoint, tmp_path):
    cert, key, ca = issue(tmp_path, "public", "IP:127.0.0.1")
    async with local_fleet(checkpoint("llama"), tls_cert=cert, tls_key=key, api_key="k") as fleet:
        for address in (fleet.gateway.http_url, fleet.gateway.grpc_address):
            result = await run(f"{GENERATE} --tls-ca {ca} --api-key k", address)
            assert len(result.stdout.split()) == 3, result.exception
