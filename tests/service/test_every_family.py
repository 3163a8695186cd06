"""Every family through the gateway, both workers and real gRPC, against transformers."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_completion_matches, prompt
from tests.support.families import every_family
from tests.support.fleet import local_fleet, on_a_loop
from tests.support.service import serving

# Around the indexer's pool (4), top-k (16), the page (32), the chunk (40) and KDA's chunk (64).
LENGTHS = [1, 2, 3, 4, 5, 15, 16, 17, 19, 20, 21, 31, 32, 33, 39, 40, 41, 63, 64, 65, 81, 131]
PROMPTS = [prompt(length) for length in LENGTHS]
OPTIONS = dict(temperature=0, max_tokens=10, logprobs=10)


def check(folder, completions):
    oracle = tiny_models.load(folder)
    for tokens, completion in zip(PROMPTS, completions, strict=True):
        usage = completion.usage
        assert (usage.transferred_tokens, usage.completion_tokens) == (len(tokens), 10)
        assert_completion_matches(oracle, tokens, completion)


@every_family(quick=["kimi_linear"])
@on_a_loop
async def test_concurrent_prompts_around_every_boundary(checkpoint, family):
    folder = checkpoint(family)
    async with local_fleet(folder, page_size=32, chunk_size=40, max_seqs=32) as fleet:
        completions = await asyncio.gather(*(fleet.client.generate(p, **OPTIONS) for p in PROMPTS))
    check(folder, completions)


def test_the_same_with_each_worker_a_ray_actor(checkpoint):
    """Ray knows nothing of the family, so one is enough. This one has KDA and sparse MLA."""
    folder, flags = checkpoint("glm5_next"), ("--page-size", 32, "--chunk-size", 40)
    with (
        serving(folder, *flags, "--device", "cpu") as service,
        ThreadPoolExecutor(len(PROMPTS)) as pool,
    ):
        completions = list(pool.map(lambda p: service.client.generate(p, **OPTIONS), PROMPTS))
        service.wait_until_idle()
        assert len({service.process.pid, *(w["pid"] for w in service.workers().values())}) == 3
    check(folder, completions)
