"""Checks that a served, trained model is sane, with no reference: it predicts plain English, and
finds keys in a long prompt."""

import math
import random
import re
from importlib.resources import files
from pathlib import Path

from disagg.client import AsyncClient, RequestError
from disagg.common.errors import DisaggError
from disagg.verify.check import Check, report

# In bits a byte, which unlike perplexity does not depend on the tokenizer. A model of 135 million
# parameters needs 0.84.
MOST_BITS = 1.3
PROMPT_TOKENS = 6000  # well past a sparse model's top-k, so that the indexer has to find the keys
# Each key by its place in the prompt. Given the first half, even a small model copies the rest.
KEYS = {
    0.1: ("red door is walnut tiger", "copper violin"),
    0.5: ("green door is marble falcon", "pepper lantern"),
    0.9: ("blue door is velvet rocket", "lemon dragon"),
}
_LEAD, _REPLY_TOKENS = "The password of the", 16


async def check_service(address: str, api_key: str | None = None, tls: bool | Path = False) -> bool:
    """Prints each check of the service at this gRPC address, and returns whether all passed."""
    try:
        client = AsyncClient(address, api_key=api_key, tls=tls)
    except (OSError, ValueError) as error:
        raise DisaggError(str(error)) from None
    async with client:
        return report(await check_sanity(client))


async def check_sanity(client: AsyncClient, prompt_tokens: int = PROMPT_TOKENS) -> list[Check]:
    text = files(__package__).joinpath("sanity.txt").read_text().strip()
    try:
        context = (await client.model_info()).max_model_len
        scored = (await client.generate(text, max_tokens=1, prompt_logprobs=0)).prompt_logprobs
        assert scored
        nats = -sum(scored.logprobs)
        perplexity = math.exp(min(nats / len(scored.logprobs), 700))
        name = f"English text, at a perplexity of {perplexity:.3g}; bits a byte"
        fluency = Check(name, nats / math.log(2) / len(text.encode()), MOST_BITS)
        tokens = min(prompt_tokens, context * 9 // 10 - 200)  # room for the keys and a question
        return [
            fluency,
            await _retrieval(client, text, len(text) * tokens // len(scored.token_ids)),
        ]
    except RequestError as error:
        raise DisaggError(f"the sanity check's request failed: {error}") from None


async def _retrieval(client: AsyncClient, text: str, characters: int) -> Check:
    rng, sentences = random.Random(0), re.split(r"(?<=\.)\s+", text)
    lines = rng.choices(sentences, k=max(1, len(sentences) * characters // len(text)))
    for depth, (cue, key) in KEYS.items():
        lines.insert(int(depth * len(lines)), f"{_LEAD} {cue} {key}.")
    missed = []
    for depth, (cue, key) in KEYS.items():
        prompt = f"{' '.join(lines)} {_LEAD} {cue}"
        reply = await client.generate(prompt, max_tokens=_REPLY_TOKENS, temperature=0)
        if key not in reply.text:
            missed.append(f"{depth:.0%}")
    name = f"keys missed, of {len(KEYS)} in a prompt of {reply.usage.prompt_tokens:,} tokens"
    return Check(name + (f" (at {', '.join(missed)})" if missed else ""), len(missed), 0)
