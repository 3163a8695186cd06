"""Only a group's driver knows its n-gram drafts and its swaps, and each group chooses its own
number of drafts."""

import asyncio

import pytest

from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_completion_matches, prompt
from tests.support.fleet import GREEDY, local_fleet, on_a_loop

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "layout", [dict(tensor_parallel=2, pipeline_parallel=2), dict(data_parallel=2)], ids=str
)
@on_a_loop
async def test_n_gram_drafts(checkpoint, layout):
    """A prompt that holds its own earlier reply has matches, which the other requests lack."""
    folder = checkpoint("glm5_next")
    oracle, settings = tiny_models.load(folder), {f"decode_{k}": n for k, n in layout.items()}
    async with local_fleet(folder, chunk_size=19, speculative_tokens=3, **settings) as fleet:

        async def check(tokens):
            completion = await fleet.client.generate(tokens, **GREEDY | dict(max_tokens=16))
            assert_completion_matches(oracle, tokens, completion)

        # Whatever token comes first, it has followed the prompt's last two before.
        vocabulary = oracle.config.get_text_config().vocab_size
        every = [token for third in range(vocabulary) for token in (1, 2, third)]
        await asyncio.gather(*map(check, ([*every, 1, 2], prompt(9), prompt(30))))
        assert fleet.count("decode", "acceptance_length_count") > 0  # in whichever group


@on_a_loop
async def test_every_rank_commits_before_a_swap(checkpoint):
    folder = checkpoint("glm5_next")
    settings = dict(speculative_tokens=2, cache_tokens=128, decode_tensor_parallel=2)
    async with local_fleet(folder, **settings) as fleet:
        prompts, options = [prompt(20, seed=n) for n in range(3)], GREEDY | dict(max_tokens=40)
        replies = await asyncio.gather(*(fleet.client.generate(p, **options) for p in prompts))
        for tokens, reply in zip(prompts, replies, strict=True):
            assert_completion_matches(tiny_models.load(folder), tokens, reply)
        assert fleet.count("decode", "preemptions_total") > 0
        assert fleet.count("decode", "recomputed_tokens_total") == 0
