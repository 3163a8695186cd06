"""The gauges that Kubernetes' inference gateway reads."""

import asyncio

from prometheus_client.parser import text_string_to_metric_families

from disagg.gateway.api import load_gauges
from tests.oracle.tiny_models import prompt
from tests.support.fleet import get, local_fleet, on_a_loop, until


@on_a_loop
async def test_a_sidecar_reports_the_fleets_queues_and_cache(checkpoint, monkeypatch):
    async def gauges():
        families = text_string_to_metric_families((await get(fleet, "metrics"))[1])
        return {f.name[5:]: f.samples for f in families if f.name.startswith("vllm:")}

    async def load():
        found = await gauges()
        names = "num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"
        return [sample.value for name in names for sample in found[name]]

    monkeypatch.setattr(load_gauges, "FRESH_SECONDS", 0)
    async with local_fleet(checkpoint("llama"), dict(max_seqs=1), dict(max_seqs=3)) as fleet:
        fleet.gateway.core.is_sidecar = True
        assert await load() == [0, 0, 0]
        (info,) = (await gauges())["cache_config_info"]
        assert info.labels == dict(block_size="16", num_gpu_blocks="128")

        # One is held in prefill, two wait for it with their pages, and two wait for a slot.
        fleet.hold_after("prefill", 0)
        requests = (fleet.client.generate(prompt(30, n), max_tokens=2) for n in range(5))
        calls = list(map(asyncio.create_task, requests))
        schedulers = [fleet.engine(name).scheduler for name in ("prefill", "decode")]
        queues = [(1, 2), (3, 2)]
        await until(lambda: [(len(s.admitted), len(s.waiting)) for s in schedulers] == queues)
        assert await load() == [4, 1, 6 / 128]

        for call in calls:
            call.cancel()
        await until(fleet.idle)
        monkeypatch.setattr(load_gauges, "FRESH_SECONDS", 1000)
        assert await load() == [4, 1, 6 / 128]
        monkeypatch.setattr(load_gauges, "FRESH_SECONDS", 0)
        await fleet.kill("decode")
        assert not await gauges()
