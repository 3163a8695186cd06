"""What moves between real workers, when, and by which transport."""

import asyncio
import threading

import pytest

from disagg.kv_transfer.copier import Copier
from disagg.kv_transfer.transports import grpc_transport
from disagg.worker import prefill
from tests.oracle.tiny_models import prompt
from tests.support.engines import after_read, before_forward
from tests.support.fleet import GREEDY, on_a_loop, until
from tests.support.kv_transfer import PROMPT, TRANSPORTS, holding_frames, local_fleet


@pytest.mark.parametrize("transport", ["grpc", "auto", "nixl", "cut", "cut and staged"])
@on_a_loop
async def test_no_part_is_left_behind(folder, check, device, transport, monkeypatch):
    staged = transport.endswith("staged")  # as on a GPU
    if transport.startswith("cut"):
        monkeypatch.setattr(grpc_transport, "FRAME_BYTES", 700)
        monkeypatch.setattr(grpc_transport, "STAGING_BYTES", 2100)
        transport = "grpc"
    if transport == "nixl":
        pytest.importorskip("nixl")
    if staged:
        monkeypatch.setattr(Copier, "reaches_any_memory", False)
    settings = dict(chunk_size=19, device=device.type, decode=dict(cache_tokens=999, max_seqs=5))
    settings["kv_transport"] = transport
    async with local_fleet(folder, **settings) as fleet:
        await asyncio.gather(*(check(fleet, tokens=prompt(n)) for n in (71, 1, 32, 18)))
        layout = fleet.engine("decode").runner.cache.layout
        # CUDA does not let a process map its own memory.
        used = transport.replace("auto", "shm" if device.type == "cpu" else "grpc")
        assert fleet.moved(used) == (5 + 1 + 2 + 2) * layout.page_bytes + 4 * layout.slot_bytes


@TRANSPORTS
@on_a_loop
async def test_pages_leave_while_later_chunks_are_computed(folder, check, transport):
    async with local_fleet(folder, chunk_size=40, kv_transport=transport) as fleet:
        runner, moving = fleet.engine("prefill").runner, threading.Event()
        before_forward(runner, lambda plan: not plan[0].cached or moving.wait(20) or 1 / 0)
        call = asyncio.create_task(check(fleet))
        two_pages = 2 * runner.cache.layout.page_bytes
        await until(lambda: fleet.moved(transport.replace("auto", "shm")) == two_pages)
        moving.set()
        await call


@pytest.mark.parametrize("transport", ["grpc", "nixl"])
@on_a_loop
async def test_the_last_chunk_leaves_layer_by_layer(folder, check, device, transport, monkeypatch):
    pytest.importorskip(transport)
    monkeypatch.setattr(prefill, "ANNOUNCED_BYTES", 1)
    async with local_fleet(folder, kv_transport=transport, device=device.type) as fleet:
        runner, moving = fleet.engine("prefill").runner, threading.Event()
        others = runner.model.blocks[:-1]
        after_read(runner, lambda plan, tokens: tokens if moving.wait(20) else 1 / 0)
        call = asyncio.create_task(check(fleet))
        earlier = sum(
            part.unit_bytes * (5 if part.part.paged else 1)
            for part in runner.cache.layout.parts
            for layer in part.layers
            if layer < len(others)
        )
        await until(lambda: fleet.moved(transport) == earlier)
        moving.set()
        await call


@on_a_loop
async def test_the_first_token_does_not_wait_for_the_cache(folder):
    release = threading.Event()
    async with local_fleet(folder, kv_transport="grpc") as fleet:
        fleet.intercept_frames(lambda frames: release.wait(20) and frames)
        stream = fleet.client.stream(PROMPT, **GREEDY)
        assert len((await anext(stream)).token_ids) == 1 and not fleet.moved("grpc")
        release.set()
        assert [response async for response in stream][-1].finish.usage.completion_tokens == 6


@on_a_loop
async def test_a_slow_receiver_slows_its_own_request_only(folder, check):
    reached, release = threading.Event(), threading.Event()
    async with local_fleet(folder, kv_transport="grpc") as fleet:
        fleet.intercept_frames(holding_frames(reached, release))
        slow = asyncio.create_task(check(fleet))
        await until(reached.is_set)
        await check(fleet, tokens=prompt(50, seed=1))
        assert not slow.done()
        release.set()
        await slow


@on_a_loop
async def test_a_pool_that_cannot_be_mapped_is_read_over_grpc(folder, check, tmp_path):
    """As in another container, where the same numbers name another file."""
    async with local_fleet(folder) as fleet:
        with (tmp_path / "other").open("wb") as other:
            fleet.pool().file.descriptor = other.fileno()
            await check(fleet)
        assert fleet.moved("grpc") and not fleet.moved("shm")


@on_a_loop
async def test_a_prompt_too_long_for_the_prefill_worker_is_computed_locally(folder, check):
    async with local_fleet(folder, prefill=dict(cache_tokens=64)) as fleet:
        await check(fleet, transferred=False)
        await check(fleet, tokens=prompt(64))
        assert fleet.failures("refused") == 1
