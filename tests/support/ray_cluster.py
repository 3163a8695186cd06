"""A Ray cluster in a process of its own, for a service to join."""

import contextlib
import subprocess
import sys

import psutil

from tests.support.service import user_environment

_HOST = """
import sys
from disagg.cluster.ray.session import ray_session
with ray_session(None):
    import ray
    from ray.experimental.internal_kv import _internal_kv_list
    print(ray.get_runtime_context().gcs_address, flush=True)
    for _ in sys.stdin:
        actors = ray.util.list_named_actors(all_namespaces=True)
        print(len(actors) + len(_internal_kv_list("", namespace="disagg")), flush=True)
"""


class Cluster:
    def __init__(self, host, environment):
        self._host, self.environment = host, environment
        self.process = psutil.Process(host.pid)
        self.flags = "--ray-address", host.stdout.readline().strip()

    def leftovers(self):
        """Named actors and saved rosters."""
        print(file=self._host.stdin, flush=True)
        return int(self._host.stdout.readline())


@contextlib.contextmanager
def ray_cluster():
    quiet = dict(RAY_AUTH_TOKEN="0" * 64, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    command = [sys.executable, "-c", _HOST]
    with subprocess.Popen(command, env=user_environment(**quiet), **pipes) as host:
        yield Cluster(host, quiet)
