"""Workers and a gateway on real sockets in the test's own process, without Ray, so that a test can
look inside them and stand between them."""

import asyncio
import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import grpc

from disagg.client import AsyncClient
from disagg.common import rpc
from disagg.common.settings import ServeConfig
from disagg.distributed.process_group import Rendezvous
from disagg.engine.scheduler.scheduler import Scheduler
from disagg.gateway.api.authentication import Authentication
from disagg.gateway.model_info import load_model_info
from disagg.gateway.server import Gateway
from disagg.kv_transfer.transports.grpc_transport import READ
from disagg.v1.controller_pb2 import WORKER_STATE_READY, Fleet, Member
from disagg.v1.worker_pb2_grpc import (
    PrefillStub,
    WorkerServicer,
    WorkerStub,
    add_PrefillServicer_to_server,
    add_WorkerServicer_to_server,
)
from disagg.worker.server import Worker
from tests.support.engines import SMALL, before_forward, count, poison
from tests.support.tokenizer import END
from tests.support.wire import Wire

HOST = "127.0.0.1"
GREEDY = dict(temperature=0, max_tokens=6, logprobs=5)


async def with_threads(test):
    """Every rank of a worker needs a thread at once, to load."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(24))
    await asyncio.wait_for(test, 240)


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(with_threads(test(*args, **kwargs)))

    return run


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def get(fleet, route, **options):
    url = f"{fleet.gateway.http_url}/{route}"
    async with aiohttp.ClientSession() as session, session.get(url, **options) as response:
        return response.status, await response.text()


class LocalFleet:
    """A worker's name is its role, or its role, a dash and anything."""

    def __init__(self, folder, settings):
        self.folder, self._settings = folder, SMALL | dict(grpc_port=0, http_port=0) | settings
        self.workers, self.ranks, self.members, self._ports = {}, {}, {}, {}
        config = ServeConfig(str(folder), **{"served_model_name": "tiny"} | self._settings)
        self.gateway = Gateway(
            load_model_info(folder, config)[0], config, Authentication.read(config)
        )
        self.credentials = self.gateway.auth.cluster
        self.cleanup = contextlib.AsyncExitStack()

    async def start(self, name, folder=None, port=0, prepare=lambda: None, **settings):
        folder, role = folder or self.folder, name.partition("-")[0]
        config = ServeConfig(str(folder), **self._settings | settings)
        layout, places = config.layout(role), [None]
        if layout.ranks > 1:
            first = Rendezvous.first(layout, HOST, timeout=120)
            places = [
                first,
                *(first._replace(rank=n, descriptor=None) for n in range(1, layout.ranks)),
            ]
        worker, *others = await asyncio.gather(
            *(Worker.load(role, config, folder, self.credentials, rendezvous=s) for s in places)
        )
        self.workers[name], self.ranks[name] = worker, others
        for each in (worker, *others):
            poison(each.rank.engine.runner.cache)
        prepare()
        endpoint, *_ = await asyncio.gather(
            worker.listen(HOST, port), *(other.listen(HOST) for other in others)
        )
        self._ports[name] = int(endpoint.address.rpartition(":")[2])
        self.members[name] = Member(id=name, role=role, state=WORKER_STATE_READY, endpoint=endpoint)
        self.announce()

    async def kill(self, name):
        """Returns the port that it had. The gateway is not told."""
        await self.workers.pop(name).stop()
        for rank in self.ranks.pop(name):
            await rank.stop()
        return self._ports[name]

    async def wire_to(self, name):
        """From now on this worker is reached through a wire that can be cut."""
        endpoint = self.members[name].endpoint
        wire = await self.cleanup.enter_async_context(Wire(endpoint.address))
        endpoint.address = wire.address
        self.announce()
        return wire

    def hold_after(self, name, tokens):
        """Requests on this worker get no further than this much output."""
        scheduler = self.engine(name).scheduler

        def schedule():
            admitted, plan = Scheduler.schedule(scheduler)
            held = [r for r in plan if r.output_length + r.pending >= tokens]
            return admitted, {r: work for r, work in plan.items() if r not in held}

        scheduler.schedule = schedule

    def slow_down(self, name, seconds=0.02):
        before_forward(self.engine(name).runner, lambda plan: time.sleep(seconds))

    def script(self, text):
        """Every reply is now this text and then the end, as far as any mask allows."""
        tokens = [*self.gateway.core.model_info.tokenizer.encode(text, False).ids, END]
        for name in self.workers:
            sampler = self.engine(name).runner._sampler

            def sample(logits, draws, slots, sampler=sampler):
                logits = logits.clone()
                for row, draw in enumerate(draws):
                    logits[row, tokens[min(draw.number, len(tokens) - 1)]] += 50
                return type(sampler).sample(sampler, logits, draws, slots)

            sampler.sample = sample

    async def intercept(self, tamper):
        """Pass each KV transfer's events through the async generator `tamper`."""
        channel = rpc.Channel(self.members["prefill"].endpoint.address, self.credentials)
        self.cleanup.push_async_callback(channel.close)

        class Proxy(WorkerServicer):
            async def Run(self, requests, context):
                call = PrefillStub(channel).Run(requests)
                try:
                    async for event in tamper(call):
                        await context.write(event)
                except grpc.aio.AioRpcError as error:
                    await context.abort(error.code(), error.details(), error.trailing_metadata())
                finally:
                    call.cancel()

            async def Heartbeat(self, request, context):
                with contextlib.suppress(grpc.aio.AioRpcError):
                    async for status in WorkerStub(channel).Heartbeat(request):
                        await context.write(status)

        listener = rpc.Listener.internal(self.credentials)
        add_PrefillServicer_to_server(Proxy(), listener.server)
        add_WorkerServicer_to_server(Proxy(), listener.server)
        self.members["prefill"].endpoint.address = await listener.start("127.0.0.1")
        self.cleanup.push_async_callback(listener.server.stop, None)
        self.announce()

    def intercept_frames(self, tamper, rank=0):
        """Pass each read's list of frames through `tamper`, which may block."""
        pool = self.pool(rank)
        far = rpc.Connection(pool.address, self.credentials, READ)
        proxy = rpc.ThreadedListener(
            self.credentials, READ, lambda m: tamper(list(far.call(m))), 16
        )
        pool.address = proxy.start("127.0.0.1")
        self.cleanup.callback(far.close)
        self.cleanup.push_async_callback(proxy.stop)

    def pool(self, rank=0):
        """As the prefill worker describes it to receivers."""
        return self.workers["prefill"]._rank_clients.pools[rank]

    def moved(self, transport):
        registries = (engine.metrics.registry for engine in self.groups("decode"))
        series = "disagg_kv_transfer_bytes_total", {"transport": transport}
        return sum(registry.get_sample_value(*series) for registry in registries)

    def groups(self, name):
        """The engine of each data-parallel group."""
        ranks = self.workers[name], *self.ranks[name]
        return [rank.thread.engine for rank in ranks if isinstance(rank, Worker)]

    def engine(self, role):
        return self.workers[role].thread.engine

    def failures(self, reason):
        registry = self.engine("decode").metrics.registry
        return registry.get_sample_value("disagg_kv_transfer_failures_total", {"reason": reason})

    def count(self, name, series, **labels):
        return sum(count(engine, series, **labels) for engine in self.groups(name))

    async def add_gateway(self):
        """Another gateway for the same workers, which knows nothing yet; and a client of it."""
        config = ServeConfig(str(self.folder), **{"served_model_name": "tiny"} | self._settings)
        gateway = Gateway(self.gateway.core.model_info, config, self.gateway.auth)
        gateway.core.fleet.update(Fleet(workers=self.members.values()))
        await gateway.listen()
        self.cleanup.push_async_callback(gateway.stop)
        return gateway, await self.cleanup.enter_async_context(AsyncClient(gateway.grpc_address))

    def idle(self):
        schedulers = [engine.scheduler for name in self.workers for engine in self.groups(name)]
        return not any(s.pages.in_use or s.slots.in_use or s.waiting for s in schedulers)

    def announce(self):
        self.gateway.core.fleet.update(Fleet(workers=self.members.values()))


@contextlib.asynccontextmanager
async def local_fleet(folder, prefill=None, decode=None, **settings):
    """`prefill` and `decode` are settings of one role; with `prefill=False` there is no such
    worker. Nothing may be left held at the end."""
    fleet = LocalFleet(folder, settings)
    async with fleet.cleanup as cleanup:
        try:
            if prefill is not False:
                await fleet.start("prefill", **prefill or {})
            await fleet.start("decode", **decode or {})
            await fleet.gateway.listen()
            cleanup.push_async_callback(fleet.gateway.stop)
            fleet.client = await cleanup.enter_async_context(
                AsyncClient(fleet.gateway.grpc_address)
            )
            yield fleet
            await until(fleet.idle)
        finally:
            for role in list(fleet.workers):
                await fleet.kill(role)
