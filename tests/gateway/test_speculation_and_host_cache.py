"""Speculative decoding with the host cache, in a whole fleet."""

import asyncio

import pytest

from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_completion_matches, prompt
from tests.support.fleet import GREEDY, local_fleet, on_a_loop, until

BOTH = dict(speculative_tokens=2, host_cache_gib=1)


def tokens_a_step(fleet, name="decode"):
    value = fleet.engine(name).metrics.registry.get_sample_value
    return value("disagg_acceptance_length_sum") / value("disagg_acceptance_length_count")


@pytest.mark.parametrize(
    ("family", "transport", "ranks"),
    [("glm5_next", "grpc", (1, 2)), ("glm_moe_dsa", "auto", (2, 1))],
)
@on_a_loop
async def test_kv_transfers_between_tensor_parallel_sizes_and_repeated_prompts(
    drafting, family, transport, ranks
):
    folder, oracle = drafting(family), tiny_models.load(drafting(family) / "plain")
    sizes = dict(prefill_tensor_parallel=ranks[0], decode_tensor_parallel=ranks[1])
    async with local_fleet(folder, chunk_size=19, kv_transport=transport, **sizes, **BOTH) as fleet:

        async def check(tokens):
            completion = await fleet.client.generate(tokens, **GREEDY | dict(max_tokens=20))
            assert_completion_matches(oracle, tokens, completion)
            return completion.usage

        usages = await asyncio.gather(*(check(prompt(n)) for n in (71, 1, 32)))
        assert [usage.transferred_tokens for usage in usages] == [71, 1, 32]
        assert (await check(prompt(71))).cached_tokens == 64
        assert tokens_a_step(fleet) > 1.2


@on_a_loop
async def test_the_draft_layers_cache_is_transferred_too(drafting, device):
    """Wrong draft tokens would change no token, so the caches themselves are compared."""
    folder, caches = drafting("glm5_next"), []
    for local_below in (0, 999):
        settings = dict(device=device.type, chunk_size=19, local_prefill_below=local_below)
        async with local_fleet(folder, **settings, **BOTH) as fleet:
            completion = await fleet.client.generate(prompt(45), **GREEDY | dict(max_tokens=22))
            assert bool(completion.usage.transferred_tokens) != bool(local_below)
            cache = fleet.engine("decode").runner.cache
            pools = zip(cache.layout.parts, cache.tensors, strict=True)
            caches.append([pool[-1, :4].cpu().clone() for p, pool in pools if p.part.paged])
    for moved, computed in zip(*caches, strict=True):
        assert (moved - computed).abs().max() < 1e-4


@on_a_loop
async def test_a_sampled_reply_is_the_plain_one_though_its_worker_dies(drafting):
    folder, asked = drafting("glm5_next"), dict(prompt=prompt(30), seed=4, max_tokens=50)
    async with local_fleet(folder) as fleet:
        expected = await fleet.client.generate(**asked)
    async with local_fleet(folder, **BOTH) as fleet:
        fleet.hold_after("decode", 15)
        call = asyncio.create_task(fleet.client.generate(**asked))
        sent = fleet.gateway.core.metrics.registry.get_sample_value
        await until(lambda: sent("disagg_generated_tokens_total") >= 15)
        await fleet.start("decode-2")
        await fleet.kill("decode")
        moved = await call
        assert (moved.token_ids, moved.usage.migrations) == (expected.token_ids, 1)
        assert tokens_a_step(fleet, "decode-2") > 1.2
