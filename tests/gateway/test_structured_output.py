"""Structured output, logit bias and prompt logprobs, across KV transfers, ranks and failover."""

import asyncio
import json

import grpc
import jsonschema
import pytest
import torch

from disagg.client import RequestError
from disagg.gateway.chat.grammars import schemas
from tests.oracle import tiny_models
from tests.oracle.tiny_models import prompt
from tests.support.engines import keep_device_busy
from tests.support.fleet import local_fleet, on_a_loop, until
from tests.support.tokenizer import END, with_end_token, with_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "pattern": "^[a-z]{12,20}$"},
        "counts": {"type": "array", "items": {"enum": [1, 22]}, "minItems": 3, "maxItems": 5},
    },
    "required": ["word", "counts"],
    "additionalProperties": False,
}
STRUCTURED = dict(
    prompt=prompt(30), json_schema=SCHEMA, seed=1, prompt_logprobs=2, logit_bias={97: 2}
)


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return with_end_token(checkpoint, tmp_path_factory.mktemp("ending"), "kimi_linear")


@pytest.mark.parametrize("ranks", [1, 2])
@on_a_loop
async def test_structured_output_covers_the_first_token_with_prompt_logprobs(folder, ranks):
    tokens = STRUCTURED["prompt"]
    with torch.inference_mode():
        logits = tiny_models.load(folder)(torch.tensor([tokens]), use_cache=False).logits
    expected = logits[0, :-1].log_softmax(-1)
    async with local_fleet(folder, tensor_parallel=ranks, chunk_size=13) as fleet:
        keep_device_busy(fleet.engine("decode"))
        await fleet.client.generate(tokens, max_tokens=1)  # the prefix cache must not be used
        moved = await fleet.client.generate(**STRUCTURED)
        await fleet.kill("prefill")
        local = await fleet.client.generate(**STRUCTURED)
    assert [c.usage.transferred_tokens for c in (moved, local)] == [30, 0]
    assert moved.token_ids == local.token_ids and moved.token_ids[-1] == END
    jsonschema.validate(json.loads(moved.text), SCHEMA)
    for completion in (moved, local):
        scores, top = completion.prompt_logprobs, expected.topk(2)
        assert (list(scores.token_ids), completion.usage.cached_tokens) == (tokens, 0)
        assert scores.logprobs == pytest.approx(expected[range(29), tokens[1:]].tolist(), abs=1e-3)
        assert scores.top_logprobs == pytest.approx(top.values.flatten().tolist(), abs=1e-3)
        assert scores.top_ids == top.indices.flatten().tolist()


@on_a_loop
async def test_structured_output_survives_failover(folder):
    async with local_fleet(folder) as fleet:
        expected = await fleet.client.generate(**STRUCTURED)
        fleet.hold_after("decode", 15)
        call = asyncio.create_task(fleet.client.generate(**STRUCTURED))
        sent = fleet.gateway.core.metrics.registry.get_sample_value
        await until(lambda: sent("disagg_generated_tokens_total") == len(expected.token_ids) + 15)
        await fleet.start("decode-2")
        await fleet.kill("decode")
        moved = await call
    assert (moved.text, moved.usage.migrations) == (expected.text, 1)
    assert len(moved.prompt_logprobs.logprobs) == 29


@on_a_loop
async def test_an_unsupported_schema_or_option_is_refused_with_its_cause(folder):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(6000)} | {"6000": {}}
    cases = [
        (dict(json_schema="{"), "json_schema must be a JSON object"),
        (dict(json_schema={"type": "thing"}), "Invalid type: thing"),
        (dict(json_schema={"uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (dict(json_schema={"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (dict(json_schema={"$ref": "#/$defs/0", "$defs": chain}), "levels deep"),
        (dict(json_schema={"required": list(map(str, range(2000)))}), "2000 properties"),
        (dict(json_schema={"title": "x" * schemas.MAX_SCHEMA_BYTES}), "the limit is 262144"),
        (dict(json_schema={}, ignore_eos=True), "ignore_eos"),
        (dict(logit_bias={288: 1}), "logit_bias has token 288"),
        (dict(logit_bias={1: float("nan")}), "logit_bias must be between"),
        (dict(prompt_logprobs=289), "prompt_logprobs is 289"),
    ]
    async with local_fleet(folder) as fleet:
        for options, cause in cases:
            with pytest.raises(RequestError, match=cause) as refusal:
                await fleet.client.generate("a", **options)
            assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT


@on_a_loop
async def test_a_model_that_cannot_end_is_given_no_schema(checkpoint, tmp_path):
    async with local_fleet(with_tokenizer(checkpoint("kimi_linear"), tmp_path)) as fleet:
        with pytest.raises(RequestError, match="no end-of-sequence token"):
            await fleet.client.generate(**STRUCTURED)
