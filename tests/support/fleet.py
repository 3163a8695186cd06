"""Workers and a gateway on real sockets in the test's own process, without Ray, so that a test can
look inside them and stand between them."""

import asyncio
import contextlib
import functools

import grpc

from disagg import rpc
from disagg.client import AsyncClient
from disagg.config import EngineConfig
from disagg.gateway.card import ModelCard
from disagg.gateway.server import Gateway
from disagg.v1.controller_pb2 import WORKER_STATE_READY, Fleet, Member
from disagg.v1.worker_pb2_grpc import PrefillStub, add_PrefillServicer_to_server
from disagg.worker.server import Worker
from tests.support.engines import SMALL, poison

GREEDY = dict(temperature=0, max_tokens=6, logprobs=5)


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 240))

    return run


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


class LocalFleet:
    def __init__(self, folder, settings):
        self.folder, self._settings = folder, SMALL | settings
        self.workers, self._members, self._ports = {}, {}, {}
        self.gateway = Gateway(ModelCard.read(folder, "tiny"))
        self.cleanup = contextlib.AsyncExitStack()

    async def start(self, role, folder=None, port=0, **settings):
        folder = folder or self.folder
        config = EngineConfig(str(folder), **self._settings | settings)
        worker = self.workers[role] = await Worker.load(role, config, folder)
        poison(worker.thread.engine.runner.cache)
        endpoint = await worker.listen("127.0.0.1", port)
        self._ports[role] = int(endpoint.address.rpartition(":")[2])
        self._members[role] = Member(
            id=role, role=role, state=WORKER_STATE_READY, endpoint=endpoint
        )
        self._announce()

    async def kill(self, role):
        """Returns the port that it had."""
        await self.workers.pop(role).stop()
        return self._ports[role]

    async def intercept(self, tamper):
        """Pass each hand-over's events through the async generator `tamper`."""
        channel = await self.cleanup.enter_async_context(
            rpc.connect(self._members["prefill"].endpoint.address)
        )

        class Proxy:
            async def Run(self, request, context):
                call = PrefillStub(channel).Run(request)
                try:
                    async for event in tamper(call):
                        await context.write(event)
                except grpc.aio.AioRpcError as error:
                    await context.abort(error.code(), error.details())
                finally:
                    call.cancel()

        server = rpc.new_server()
        add_PrefillServicer_to_server(Proxy(), server)
        self._members["prefill"].endpoint.address = rpc.listen(server, "127.0.0.1")
        await server.start()
        self.cleanup.push_async_callback(server.stop, None)
        self._announce()

    def engine(self, role):
        return self.workers[role].thread.engine

    def failures(self, reason):
        registry = self.engine("decode").metrics.registry
        return registry.get_sample_value("disagg_kv_transfer_failures_total", {"reason": reason})

    def idle(self):
        schedulers = [self.engine(role).scheduler for role in self.workers]
        return not any(s.pages.in_use or s.slots.in_use or s.waiting for s in schedulers)

    def _announce(self):
        self.gateway.core.fleet.update(Fleet(workers=self._members.values()))


@contextlib.asynccontextmanager
async def local_fleet(folder, prefill=None, decode=None, **settings):
    """`prefill` and `decode` are settings of one role. Nothing may be left held at the end."""
    fleet = LocalFleet(folder, settings)
    async with fleet.cleanup as cleanup:
        try:
            await fleet.start("prefill", **prefill or {})
            await fleet.start("decode", **decode or {})
            await fleet.gateway.listen("127.0.0.1", 0, 0)
            cleanup.push_async_callback(fleet.gateway.stop)
            fleet.client = await cleanup.enter_async_context(
                AsyncClient(fleet.gateway.grpc_address)
            )
            yield fleet
            await until(fleet.idle)
        finally:
            for role in list(fleet.workers):
                await fleet.kill(role)
