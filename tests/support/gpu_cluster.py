"""A Ray cluster of several nodes with logical GPUs, and the real controller over ranks that load
nothing. It runs in a process of its own, which answers one JSON command a line."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from tests.support.hosts import QUIET_RAY, ROOT
from tests.support.service import user_environment

ENVIRONMENT = QUIET_RAY | dict(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="0" * 64)
PATIENCE_SECONDS = 120


@contextlib.contextmanager
def gpu_cluster(**environment):
    """Yields `ask`: ask("serve", tensor_parallel=2) calls that method of `_Host`."""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT)
    variables = user_environment(**ENVIRONMENT, **environment)
    with subprocess.Popen([sys.executable, "-m", __name__], env=variables, **pipes) as host:

        def ask(command, **arguments):
            print(json.dumps([command, arguments]), file=host.stdin, flush=True)
            return json.loads(host.stdout.readline())

        yield ask


class _Probe:
    def where(self):
        import ray

        from disagg.cluster.ray.visible_gpus import visible_gpus

        name = ray.get_runtime_context().get_node_labels()["name"]
        return name, visible_gpus()["CUDA_VISIBLE_DEVICES"]


class _Host:
    def __init__(self, cluster):
        self._cluster, self._nodes, self._ranks = cluster, {}, {}

    async def address(self):
        return self._cluster.gcs_address

    async def add_node(self, name, gpus, visible=None, **resources):
        with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": visible} if visible else {}):
            self._nodes[name] = self._cluster.add_node(
                num_cpus=0, num_gpus=gpus, resources=resources, labels={"name": name}, **_SMALL
            )

    async def remove_node(self, name):
        self._cluster.remove_node(self._nodes.pop(name))

    async def serve(self, **settings):
        """Replaces the fleet, as `disagg serve --ray-address` would start it."""
        from disagg.cluster.placement import place
        from disagg.cluster.ray import controller
        from disagg.cluster.ray.nodes import node_resources
        from disagg.cluster.spec import WorkerSpec
        from disagg.common.credentials import ClusterCredentials
        from disagg.common.settings import ROLES, ServeConfig

        await self.stop()
        config = ServeConfig("m", ray_address="auto", **settings)
        config, demands, _ = place(config, node_resources())
        controller.WorkerSupervisor = self._supervisor
        template = WorkerSpec("", "decode", config, Path(), demands, ClusterCredentials())
        self._controller = controller.Controller(template, find_model=None)
        for role in ROLES:
            self._controller._set_size(role, config.workers(role))
        self._running = asyncio.create_task(self._controller.run())

    async def scale(self, **counts):
        from disagg.v1.controller_pb2 import ScaleRequest

        await self._controller.Scale(ScaleRequest(**counts), None)

    async def where(self, workers):
        """The node and the visible GPUs of each rank of these workers, once they all run."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not set(workers) <= set(self._ranks):
                await asyncio.sleep(0.05)
            return {w: [await rank.where.remote() for rank in self._ranks[w]] for w in workers}

    async def stop(self):
        import ray

        from disagg.cluster.ray.fleet_state import erase_fleet_state
        from disagg.cluster.ray.placement_groups import remove_group

        if self._ranks:
            self._running.cancel()
        for name in list(self._ranks):
            for rank in self._ranks.pop(name):
                ray.kill(rank)
            remove_group(name)
        erase_fleet_state()
        async with asyncio.timeout(PATIENCE_SECONDS):
            while ray.available_resources().get("GPU") != ray.cluster_resources().get("GPU"):
                await asyncio.sleep(0.1)

    def _supervisor(self, spec, member, *_):
        import ray

        from disagg.cluster.ray.placement_groups import placement_of

        async def run():
            probe = ray.remote(max_restarts=-1, max_task_retries=-1)(_Probe)
            self._ranks[spec.id] = [
                probe.options(name=None if n else spec.id, **placement_of(spec, n)).remote()
                for n in range(spec.ranks)
            ]
            await asyncio.Event().wait()

        return mock.Mock(member=member, run=run)


_SMALL = dict(object_store_memory=80 << 20, node_ip_address="127.0.0.1", include_dashboard=False)


async def _main():
    import ray
    from ray.cluster_utils import Cluster

    answers, sys.stdout = sys.stdout, sys.stderr
    ray._private.node.Node.start_api_server = lambda *_, **__: None  # it asks for cloud metadata
    cluster = Cluster(initialize_head=True, head_node_args=dict(num_cpus=0, **_SMALL))
    try:
        ray.init(cluster.address, namespace="placement", logging_level="error")
        host = _Host(cluster)
        while line := await asyncio.to_thread(sys.stdin.readline):
            command, arguments = json.loads(line)
            print(json.dumps(await getattr(host, command)(**arguments)), file=answers, flush=True)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    asyncio.run(_main())
