"""Who holds which cache when a KV transfer stalls, is cancelled or loses a worker."""

import asyncio
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from disagg.kv_cache.parts import CacheLayout, CachePart
from disagg.kv_cache.pools import CachePools
from disagg.kv_transfer import copier, errors, receiver
from disagg.kv_transfer.transports import grpc_transport, ipc_transport, nixl_reads
from disagg.worker import prefill
from disagg_kernels.copy import Runs
from tests.oracle.tiny_models import prompt
from tests.support.engines import before_forward
from tests.support.fleet import GREEDY, on_a_loop, until
from tests.support.kv_transfer import (
    PROMPT,
    TRANSPORTS,
    assert_next_request_waits,
    holding,
    holding_frames,
    local_fleet,
)


@on_a_loop
async def test_a_dead_sender_is_unmapped(folder, check):
    async with local_fleet(folder) as fleet:
        await check(fleet)
        name = ipc_transport._file_name(fleet.pool())

        def read_only_mappings():
            lines = Path("/proc/self/maps").read_text().splitlines()
            return sum(name in line and " r--s " in line for line in lines)

        assert read_only_mappings() == 1
        await fleet.kill("prefill")
        await until(lambda: not read_only_mappings())


@TRANSPORTS
@on_a_loop
async def test_a_copy_made_after_the_sender_let_go_is_not_used(
    folder, check, transport, monkeypatch
):
    """The receiver freezes. The sender gives up on it, and another request takes the pages."""
    frozen, thaw = threading.Event(), threading.Event()

    async def silent(self, seconds, settled=receiver.Receiver.settled):
        return await settled(self, 60)

    def late(source_copy):
        def copy(self, runs, guard):
            frozen.set()
            thaw.wait(20)
            source_copy(self, runs, guard)

        return copy

    monkeypatch.setattr(receiver.Receiver, "settled", silent)
    for source in (grpc_transport.GrpcSource, ipc_transport.IpcSource, nixl_reads.ReadSource):
        monkeypatch.setattr(source, "copy", late(source.copy))
    async with local_fleet(folder, kv_transport=transport) as fleet:
        monkeypatch.setattr(errors, "STALL_SECONDS", 1.0)
        call = asyncio.create_task(check(fleet, transferred=False))
        sender = fleet.engine("prefill")
        await until(lambda: frozen.is_set() and not sender.scheduler.pages.in_use)
        for tensor in sender.runner.cache.tensors:
            tensor.zero_()
        thaw.set()
        await call
        assert fleet.failures("refused") == 1


@on_a_loop
async def test_a_quick_copy_needs_no_word_from_a_sender_that_keeps_its_promise(
    folder, check, monkeypatch
):
    monkeypatch.setattr(prefill, "HELD_SECONDS", 60)
    async with local_fleet(folder) as fleet:
        await fleet.intercept(holding(asyncio.Event(), asyncio.Event()))
        await check(fleet)
        await asyncio.sleep(0.1)
        thread = fleet.workers["prefill"].thread
        (held,) = thread.engine.scheduler.admitted  # though the call has ended
        thread.remove(held)


@pytest.mark.parametrize("transport", ["auto", "nixl"])
@on_a_loop
async def test_cancelling_a_stalled_transfer_frees_both_sides(folder, transport):
    reached, resume = asyncio.Event(), threading.Event()
    async with local_fleet(folder, chunk_size=20, kv_transport=transport) as fleet:
        # The prefill worker stays busy with it, as it would with a long prompt.
        runner = fleet.engine("prefill").runner
        before_forward(runner, lambda plan: not plan[0].cached or resume.wait(20) or 1 / 0)
        await fleet.intercept(holding(reached, asyncio.Event(), at="manifest"))
        call = asyncio.create_task(fleet.client.generate(PROMPT, **GREEDY))
        await reached.wait()
        assert all(fleet.engine(role).scheduler.pages.in_use == 5 for role in fleet.workers)
        call.cancel()
        await until(lambda: not any(w.thread.open_requests for w in fleet.workers.values()))
        resume.set()
        await until(fleet.idle)


@on_a_loop
async def test_a_silent_sender_is_given_up_on(folder, check, monkeypatch):
    async with local_fleet(folder) as fleet:
        await fleet.intercept(holding(asyncio.Event(), asyncio.Event(), at="manifest"))
        monkeypatch.setattr(errors, "STALL_SECONDS", 1.0)
        await check(fleet, transferred=False)
        assert fleet.failures("stalled") == 1


@on_a_loop
async def test_a_slow_step_is_not_a_stall(folder, check, monkeypatch):
    async with local_fleet(folder) as fleet:
        monkeypatch.setattr(errors, "STALL_SECONDS", 2.0)
        runner = fleet.engine("prefill").runner
        before_forward(runner, lambda plan: threading.Event().wait(3))
        await check(fleet)


@on_a_loop
async def test_a_late_frame_cannot_reach_the_next_request(folder, check, monkeypatch):
    reached, release, dropped = threading.Event(), threading.Event(), threading.Event()
    tiny, write = dict(cache_tokens=80, max_seqs=1), copier.WriteGuard.write

    def watched(self, runs, source):
        write(self, runs, source)
        if not self.open:
            dropped.set()

    monkeypatch.setattr(copier.WriteGuard, "write", watched)
    async with local_fleet(folder, decode=tiny, kv_transport="grpc") as fleet:
        fleet.intercept_frames(holding_frames(reached, release))
        first = asyncio.create_task(fleet.client.generate(prompt(70, seed=1), **GREEDY))
        await until(reached.is_set)
        first.cancel()
        runner = fleet.engine("decode").runner
        before_forward(runner, lambda plan: release.set() or dropped.wait(20) or 1 / 0)
        await check(fleet)


@TRANSPORTS
@on_a_loop
async def test_pages_are_not_freed_under_a_running_copy(folder, check, transport, monkeypatch):
    copying, finish, scatter = threading.Event(), threading.Event(), copier.Copier.scatter

    def slow_scatter(*arguments):
        copying.set()
        finish.wait(20)
        scatter(*arguments)

    monkeypatch.setattr(copier.Copier, "scatter", slow_scatter)
    tiny = dict(cache_tokens=80, max_seqs=1)
    async with local_fleet(folder, decode=tiny, kv_transport=transport) as fleet:
        await assert_next_request_waits(fleet, check, copying, finish)


@pytest.mark.parametrize("transport", ["auto", "nixl"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
@on_a_loop
async def test_a_restart_on_the_same_address_mid_transfer(
    folder, check, role, transport, monkeypatch
):
    reached, release = asyncio.Event(), asyncio.Event()

    async def tamper(events):
        async for event in holding(reached, release)(events):
            yield event
            if role == "prefill" and release.is_set() and not restarted:
                return  # what a killed sender had not yet written is lost

    monkeypatch.setattr(prefill, "HELD_SECONDS", 0)
    restarted = False
    async with local_fleet(folder, kv_transport=transport) as fleet:
        await fleet.intercept(tamper)
        call = asyncio.create_task(check(fleet, transferred=role == "decode"))
        await reached.wait()
        port = await fleet.kill(role)
        release.set()
        if role == "decode":
            await until(lambda: not fleet.gateway.core.fleet.ready)
        await fleet.start(role, port=port)
        assert (await call).usage.migrations == (role == "decode")
        restarted = True
        await asyncio.sleep(1.5)  # the longest that a channel waits before dialling again
        await check(fleet)


@pytest.mark.gpu
@on_a_loop
async def test_a_landing_closes_only_once_its_launched_copy_has_ended():
    layout = CacheLayout([(0, CachePart("bytes", (64,), torch.uint8, 1))], 16)
    cache = CachePools(layout, pages=1, slots=1, device=torch.device("cuda"))
    guard, ones = copier.WriteGuard(copier.Copier(cache)), torch.ones_like(cache.tensors[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(guard.copier._stream):
        torch.cuda._sleep(1 << 29)
    runs = Runs(np.array([0]), np.array(cache.map.starts), np.array([ones.numel()]))
    ended = guard.launch(runs, ones.data_ptr())
    await guard.close()
    assert ended.query() and cache.tensors[0].equal(ones)
