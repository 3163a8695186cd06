"""`disagg verify --sanity`, which needs no reference."""

import asyncio

import pytest
from typer.testing import CliRunner

from disagg.cli.main import app
from disagg.common import hub
from disagg.verify.sanity import check_sanity
from tests.support.fleet import local_fleet, on_a_loop
from tests.support.tokenizer import with_tokenizer


def verify(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)])


@on_a_loop
async def test_random_weights_fail_both_checks(checkpoint, tmp_path):
    source = checkpoint("llama", num_hidden_layers=1, max_position_embeddings=2400)
    async with local_fleet(with_tokenizer(source, tmp_path), cache_tokens=4096) as fleet:
        flags = "--sanity", "--address", fleet.gateway.http_address
        result = await asyncio.to_thread(verify, *flags)
    assert result.exit_code == 1, result.exception
    assert "MISMATCH English text" in result.output and "(at 10%, 50%, 90%): 3 " in result.output


@pytest.mark.slow
@on_a_loop
async def test_a_trained_model_passes_until_its_rotation_is_wrong(smollm2):
    async with local_fleet(hub.locate(smollm2), cache_tokens=1024) as fleet:
        assert [check.passed for check in await check_sanity(fleet.client, 100)] == [True, True]
        fleet.engine("prefill").runner.model._rope._pairs = True
        assert not (await check_sanity(fleet.client, 1))[0].passed


def test_an_address_is_for_the_sanity_check_alone():
    for arguments in (["--address", "127.0.0.1:1"], ["m", "--sanity", "--address", "127.0.0.1:1"]):
        assert "either a model or --address" in str(verify(*arguments).exception)
