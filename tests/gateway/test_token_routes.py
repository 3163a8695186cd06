"""vLLM's /tokenize, /detokenize and /version."""

import aiohttp
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

import disagg
from disagg.gateway import validation
from tests.support.fleet import local_fleet, on_a_loop
from tests.support.tokenizer import END, with_end_token


@on_a_loop
async def test_text_and_chats_are_tokenized_as_they_would_be_served(
    checkpoint, tmp_path, monkeypatch
):
    folder = with_end_token(checkpoint, tmp_path, "llama")
    tokenizer = Tokenizer.from_file(file := str(folder / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing("<end> $A", special_tokens=[("<end>", END)])
    tokenizer.save(file)
    monkeypatch.setattr(validation, "TOKENIZED_PAST_CONTEXT", 64)
    async with (
        local_fleet(folder, max_model_len=64) as fleet,
        aiohttp.ClientSession(fleet.gateway.http_url) as session,
    ):

        async def post(route, **body):
            async with session.post(route, json=body) as response:
                return await response.json()

        assert await post("/tokenize", model="tiny", prompt="aé", return_token_strs=True) == dict(
            count=4,
            max_model_len=64,
            tokens=[END, *"aé".encode()],
            token_strs=["<end>", "a", r"\xc3", r"\xa9"],
        )
        assert (await post("/tokenize", prompt="a" * 128, add_special_tokens=False))["count"] == 128
        assert await post("/detokenize", tokens=[END, *"aé".encode()]) == {"prompt": "<end>aé"}
        messages = [{"role": "user", "content": "Hi"}]
        served = await fleet.client.generate(messages, max_tokens=1, prompt_logprobs=0)
        tokens = (await post("/tokenize", messages=messages))["tokens"]
        assert tokens == list(served.prompt_logprobs.token_ids)

        for route, body, param in (
            ("/tokenize", {}, "prompt"),
            ("/tokenize", {"prompt": "a" * 128}, "prompt"),
            ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
            ("/tokenize", {"messages": messages, "add_special_tokens": True}, "add_special_tokens"),
            ("/detokenize", {"tokens": [288]}, "tokens"),
            ("/detokenize", {"tokens": [-1]}, "tokens"),
            ("/detokenize", {"tokens": [1] * 129}, "tokens"),
        ):
            assert (await post(route, **body))["error"]["param"] == param
        async with session.get("/version") as response:
            assert await response.json() == {"version": disagg.__version__}
