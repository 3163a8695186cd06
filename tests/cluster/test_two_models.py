"""A gateway during a rollout, with real workers of two models and no Ray."""

import asyncio
import json

import aiohttp
import pytest

from disagg.client import RequestError
from disagg.common.settings import ServeConfig
from disagg.gateway.model_info import load_model_info
from disagg.v1.controller_pb2 import Fleet
from tests.support.fleet import local_fleet, on_a_loop, until
from tests.support.tokenizer import with_tokenizer

GREEDY = dict(temperature=0, max_tokens=12)
CHAT = [{"role": "user", "content": "hi"}]


@on_a_loop
async def test_a_request_stays_on_the_model_that_it_began_on(checkpoint, tmp_path):
    old = with_tokenizer(checkpoint("llama"), tmp_path / "old")
    new = with_tokenizer(checkpoint("llama", 1), tmp_path / "new")
    (new / "tokenizer_config.json").write_text(json.dumps({"chat_template": "new"}))
    async with local_fleet(old) as fleet, aiohttp.ClientSession() as session:
        registry, client = fleet.gateway.core.fleet, fleet.client
        expected = await client.generate(CHAT, **GREEDY)
        settings = ServeConfig(str(new), served_model_name="tiny")
        infos = [registry.served.info, load_model_info(new, settings)[0]]

        def announce(served, *generations):
            members = [m for m in fleet.members.values() if m.generation in generations]
            models = {n: dict(digest=infos[n].digest) for n in generations}
            state = Fleet(workers=members, models=models, generation=served, opened=True)
            registry.update(state, {info.digest: info for info in infos})

        async def begin():
            stream = client.stream(CHAT, **GREEDY)
            return stream, [await anext(stream)]

        async def slow_body():
            yield b'{"model": "tiny", "n": 2, "max_tokens": 12, "temperature": 0, '
            await until(lambda: registry.served.generation == 1)
            yield f'"messages": {json.dumps(CHAT)}}}'.encode()

        fleet.hold_after("decode", 3)
        stream, responses = await begin()
        url = f"{fleet.gateway.http_url}/v1/chat/completions"
        posting = asyncio.ensure_future(session.post(url, data=slow_body()))
        await until(lambda: registry.served.requests == 2)
        for name in ("prefill-new", "decode-new"):
            await fleet.start(name, new, max_model_len=99)
            fleet.members[name].generation = 1
        announce(1, 0, 1)

        reply = await client.generate(CHAT, **GREEDY)
        assert reply.usage.prompt_tokens == reply.usage.transferred_tokens == len("new")
        assert (await client.model_info()).max_model_len == 99

        # With no old decode worker, they wait for one, though a new one is ready.
        await fleet.kill("decode")
        await until(lambda: not registry.can_serve(registry.models[0]))
        fleet.announce = lambda: announce(1, 0, 1)
        await fleet.start("decode")
        responses += [response async for response in stream]
        assert [token for each in responses for token in each.token_ids] == expected.token_ids
        assert responses[-1].finish.usage.migrations == 1
        choices = (await (await posting).json())["choices"]
        assert [choice["message"]["content"] for choice in choices] == [expected.text] * 2
        await until(lambda: not registry.models[0].requests)

        # Once its model has left the fleet, a request fails rather than go on with another.
        announce(0, 0, 1)
        fleet.hold_after("decode", 3)
        stream, _ = await begin()
        announce(1, 1)
        await fleet.kill("decode")
        with pytest.raises(RequestError, match="changed its model"):
            [response async for response in stream]
