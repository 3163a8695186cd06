"""The gateway in front of a worker that has two data-parallel groups."""

import asyncio
import json
import re

from disagg.gateway.routing.registry import RETRY_SECONDS
from tests.oracle.tiny_models import prompt
from tests.support.fleet import GREEDY, get, local_fleet, on_a_loop, until


@on_a_loop
async def test_groups_are_chosen_by_load_and_prefix_and_reported_as_one(checkpoint):
    async with local_fleet(checkpoint("deepseek_v3"), decode_data_parallel=2) as fleet:
        prompts, groups = [prompt(70, seed=1), prompt(70, seed=2)], fleet.groups("decode")
        fleet.slow_down("decode")
        await asyncio.gather(*(fleet.client.generate(p, **GREEDY) for p in prompts))
        await until(fleet.idle)
        assert [engine.scheduler.pages.kept for engine in groups] == [4, 4]

        for tokens in (*prompts, *reversed(prompts)):  # each returns to the group that has it
            usage = (await fleet.client.generate(tokens, **GREEDY)).usage
            assert (usage.cached_tokens, usage.transferred_tokens) == (64, 0)
        await until(fleet.idle)

        _, decode = json.loads((await get(fleet, "status"))[1])["workers"]
        assert decode["pages"] == 2 * groups[0].scheduler.pages.capacity
        metrics = (await get(fleet, "metrics"))[1]

        def value(name, label):
            return float(re.search(rf'{name}{{.*{label}.*worker="decode".*}} (\S+)', metrics)[1])

        page_bytes = groups[0].runner.cache.layout.page_bytes
        assert value("kv_transfer_bytes_total", "shm") == 2 * 5 * page_bytes
        assert value("prefix_cache_ratio", "pages") == 8 / decode["pages"]


@on_a_loop
async def test_no_group_gets_a_request_while_one_does_not_answer(checkpoint):
    """Or one dead worker would use up a request's tries, a group at a time."""
    async with local_fleet(checkpoint("deepseek_v3"), decode_data_parallel=2) as fleet:
        registry, wire = fleet.gateway.core.fleet, await fleet.wire_to("decode")
        for group in registry.pick("decode"):
            wire.cut()
            registry.mark_unreachable(group)
            await asyncio.sleep(3 * RETRY_SECONDS)
            assert registry.pick("decode") == []
            wire.mend()
            await until(lambda: len(registry.pick("decode")) == 2)
