"""What only NIXL has to get right. The other files run their tests on it too."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from benchmarks import transfer
from disagg.common.credentials import ClusterCredentials
from disagg.common.errors import ConfigError
from disagg.kv_transfer import errors
from disagg.kv_transfer.copier import Copier, WriteGuard
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.transports import nixl_agent, nixl_reads, nixl_transport, nixl_writes
from disagg.kv_transfer.transports.nixl_devices import devices_for
from disagg.kv_transfer.transports.nixl_reads import ReadSource
from disagg.kv_transfer.transports.nixl_writes import WriteSource
from disagg.v1.worker_pb2 import Pool
from disagg.worker import rank
from disagg_kernels.copy import Runs
from tests.oracle.tiny_models import prompt
from tests.support.fleet import on_a_loop, until
from tests.support.kv_transfer import local_fleet

HOST, KEYS = "127.0.0.1", ClusterCredentials()
PLAN = transfer.Plan([64], "cpu", 1)
ONE_RUN = Runs(np.array([4096]), np.array([8192]), np.array([4 << 20]))
WAYS = pytest.mark.parametrize("way", ["shared memory", "tcp"])


class Sender:
    """Another process's pool, and one of ours to copy it to."""

    def __init__(self, pool, process):
        self.pool, self.process = pool, process
        self.sent = transfer.filled(PLAN, 0).memory.numpy()
        self.copier = Copier(transfer.filled(PLAN, 0))
        self.received = self.copier.cache.memory.numpy()

    def source(self, way="tcp", pool=None):
        self.received[:] = 0
        arguments = pool or self.pool, devices_for(HOST), self.copier
        if way == "shared memory":
            return contextlib.closing(ReadSource(*arguments))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("UCX_TLS", "tcp")
            return contextlib.closing(WriteSource(*arguments, KEYS))

    @contextlib.contextmanager
    def frozen(self):
        self.process.suspend()
        while self.process.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        try:
            yield
        finally:
            self.process.resume()


@contextlib.contextmanager
def sender_process():
    before = set(psutil.Process().children())
    with transfer.sending(PLAN, HOST, KEYS.secret) as (described,):
        started = set(psutil.Process().children()) - before
        (process,) = (p for p in started if "spawn_main" in " ".join(p.cmdline()))
        yield Sender(Pool.FromString(described), process)


@pytest.fixture(scope="module")
def sender():
    with sender_process() as started:
        yield started


def test_it_listens_only_where_the_worker_does(sender):
    with sender.source():
        processes = sender.process, psutil.Process()
        sockets = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert len(sockets) >= 4  # gRPC, and the agents of the pool, the writer and the receiver
    assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets} == {HOST}


@WAYS
def test_runs_arrive_whatever_their_gaps_and_order(sender, way):
    rng, gap = np.random.default_rng(0), nixl_reads.GAP_BYTES
    sizes = rng.choice([1, 256, 5000, 3 << 19], 2000, p=[0.3, 0.4, 0.297, 0.003])
    sources = (sizes + rng.choice([0, 1, gap, gap + 1], 2000)).cumsum() - sizes + 16  # its id
    order = np.concatenate(rng.permutation(np.split(np.arange(2000), 100)))
    runs = Runs(sources[order], (sizes + 3).cumsum()[order] - sizes[order], sizes[order])
    expected = np.zeros_like(sender.sent)
    for source, target, size in zip(*runs, strict=True):
        expected[target : target + size] = sender.sent[source : source + size]
    with sender.source(way) as source:
        reads = source.split(runs)
        assert len(reads) > 1
        for read in reads:
            source.copy(read, WriteGuard(sender.copier))
    assert np.array_equal(sender.received, expected)


def test_a_read_that_ends_after_its_request_writes_no_page(sender):
    guard = WriteGuard(sender.copier)
    with sender.source() as source, ThreadPoolExecutor(1) as thread:
        with sender.frozen():
            copy = thread.submit(source.copy, ONE_RUN, guard)
            time.sleep(0.2)
            asyncio.run(guard.close())  # it does not wait for the sender
            assert not copy.done()
        copy.result(20)
        assert not sender.received.any()
        source.copy(ONE_RUN, WriteGuard(sender.copier))
        assert sender.received.any()


def test_a_frozen_senders_reads_are_ended_for_good(sender, monkeypatch):
    monkeypatch.setattr(errors, "STALL_SECONDS", 0.3)
    with sender.source() as source:
        buffers = [buffer.zero_() for buffer in source._agent._memory]
        with sender.frozen(), pytest.raises(TransferError) as raised:
            source.copy(ONE_RUN, WriteGuard(sender.copier))
        assert raised.value.reason == "stalled" and source.broken
        time.sleep(0.2)
        assert not any(buffer.any() for buffer in buffers)


def test_a_sender_outlives_receivers_that_vanish_under_a_copy(sender):
    """UCX's emulated read would abort it."""
    for delay in np.linspace(0, 0.004, 12):
        with sender.source() as source:
            guard = WriteGuard(sender.copier)
            copies = [source.threads.submit(source.copy, ONE_RUN, guard) for _ in range(30)]
            time.sleep(delay)
            source._agent.close()
            assert any(copy.exception(20) for copy in copies)
    with sender.source() as source:
        source.copy(ONE_RUN, WriteGuard(sender.copier))


def test_a_read_is_never_emulated(sender, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    nixl = nixl_transport.Nixl("nixl", sender.copier, KEYS)
    nixl.start(HOST, None)
    with contextlib.closing(nixl.open(sender.pool)) as source:
        assert isinstance(source, WriteSource)


@WAYS
def test_metadata_of_another_pool_is_refused(sender, way):
    other = Pool(id=bytes(16), address=sender.pool.address, nixl=sender.pool.nixl)
    with pytest.raises(TransferError, match=r"other memory|another worker's"):
        sender.source(way, other)


def test_a_write_needs_the_secret(sender):
    with pytest.raises(TransferError, match="secret is missing or wrong"):
        WriteSource(sender.pool, devices_for(HOST), sender.copier, ClusterCredentials())


def test_closed_readers_leave_no_descriptor_at_either_end(sender):
    def descriptors():
        with sender.source("shared memory") as source:
            source.copy(ONE_RUN, WriteGuard(sender.copier))
        time.sleep(0.1)
        return np.array([psutil.Process().num_fds(), sender.process.num_fds()])

    first, *_, last = (descriptors() for _ in range(6))
    assert (last - first).max() < 5


def test_the_writer_of_a_silent_receiver_is_closed(sender, monkeypatch):
    monkeypatch.setattr(nixl_writes, "IDLE_SECONDS", 0)
    devices, agents = devices_for(HOST), []
    with contextlib.closing(nixl_writes.Writers(devices, sender.copier)) as writers:
        for _ in range(2):
            buffer = sender.copier.staging()
            with contextlib.closing(nixl_agent.Agent(devices, [buffer], passive=True)) as receiver:
                writers.write(np.array([0]), np.array([16]), receiver.describe(buffer))
            ((agent, _),) = writers._agents.values()
            agents.append(agent)
        assert [agent.closed for agent in agents] == [True, False]


def test_a_killed_sender_fails_every_read():
    with (
        sender_process() as sender,
        sender.source() as source,
        sender.source("shared memory") as reader,
    ):
        sender.process.suspend()
        guard = WriteGuard(sender.copier)
        copies = [source.threads.submit(source.copy, ONE_RUN, guard) for _ in range(5)]
        time.sleep(0.2)
        sender.process.kill()
        assert {copy.exception(20).reason for copy in copies} == {"unreachable"}
        with pytest.raises(TransferError):
            reader.copy(ONE_RUN, guard)
        assert source.broken and reader.broken and not sender.received.any()


@on_a_loop
async def test_a_broken_connection_is_made_anew_and_a_dead_senders_is_closed(folder, check):
    def source():
        (known,) = fleet.workers["decode"].rank.senders._known.values()
        return known.source.result()

    async with local_fleet(folder, kv_transport="nixl") as fleet:
        await check(fleet)
        (first := source())._agent.close()
        await check(fleet)
        assert not fleet.moved("grpc")
        second = source()
        assert second is not first
        await fleet.kill("prefill")
        await until(lambda: second.broken)


@on_a_loop
async def test_a_read_that_hangs_is_given_up_with_its_sender(folder, check, monkeypatch):
    """As when the host is cut off: gRPC's keepalive notices long before the read has stalled."""
    reading = threading.Event()

    def never(agent, request):
        reading.set()
        agent._check_open()

    async with local_fleet(folder, kv_transport="nixl") as fleet:
        await check(fleet)
        monkeypatch.setattr(nixl_agent.Agent, "_has_ended", never)
        call = asyncio.create_task(check(fleet, transferred=False))
        await until(reading.is_set)
        await fleet.kill("prefill")
        await call
        assert (fleet.failures("unreachable"), fleet.failures("stalled")) == (1, 0)


@pytest.mark.parametrize("sender", ["offers none", "cannot be reached"])
@on_a_loop
async def test_grpc_is_the_fallback(folder, check, sender):
    theirs = dict(kv_transport="grpc" if sender == "offers none" else "nixl")
    async with local_fleet(folder, prefill=theirs, kv_transport="nixl") as fleet:
        assert fleet.pool().HasField("nixl") == (sender != "offers none")
        fleet.workers["prefill"].rank.nixl.stop()
        fleet.workers["prefill"].rank.nixl._writers = None
        await check(fleet)
        assert fleet.moved("grpc") and not fleet.moved("nixl")


@on_a_loop
async def test_auto_takes_nixl_for_a_pool_that_it_cannot_map(folder, check, monkeypatch):
    monkeypatch.setattr(nixl_transport, "choose_devices", lambda _, host, tls: devices_for(host))
    async with local_fleet(folder) as fleet:
        await check(fleet)
        assert fleet.moved("shm") and not fleet.moved("nixl")
        fleet.pool().boot_id = "another host's"
        await fleet.start("decode-2")
        await fleet.kill("decode")
        del fleet.members["decode"]
        fleet.announce()
        await check(fleet, tokens=prompt(40))
        assert fleet.count("decode-2", "kv_transfer_bytes_total", transport="nixl")


@on_a_loop
async def test_a_missing_nixl_is_named_before_the_model_loads(folder, monkeypatch):
    monkeypatch.setattr(rank, "is_installed", lambda: False)
    monkeypatch.delattr(rank, "start_engine")
    with pytest.raises(ConfigError, match=r"pip install 'disagg\[nixl\]'"):
        async with local_fleet(folder, kv_transport="nixl"):
            pass
