"""Stopping or losing the command itself, and losing Ray's head."""

import psutil
import pytest

from tests.support.ray_cluster import ray_cluster
from tests.support.service import alive, serving, wait_for

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as cluster:
        yield cluster


def test_joining_a_cluster_leaves_it_running_and_empty(checkpoint, cluster):
    with serving(checkpoint("llama"), *cluster.flags, **cluster.environment) as service:
        assert service.client.generate([1, 2], max_tokens=2).usage.transferred_tokens == 2
        workers = [psutil.Process(worker["pid"]) for worker in service.workers().values()]
        assert set(workers) < set(cluster.process.children(recursive=True))
    wait_for(lambda: not alive(workers))
    assert cluster.leftovers() == 0


@pytest.mark.parametrize("with_controller", [False, True], ids=["alone", "with the controller"])
def test_a_killed_command_leaves_nothing_on_a_cluster(checkpoint, cluster, with_controller):
    with serving(checkpoint("llama"), *cluster.flags, **cluster.environment) as service:
        status = service.status()
        controller, *workers = (
            psutil.Process(actor["pid"]) for actor in (status["controller"], *status["workers"])
        )
        assert cluster.leftovers() == 6  # three actors; the fleet, its settings and its model
        if with_controller:
            controller.kill()
        service.process.kill()
        service.process.wait()
        wait_for(lambda: not alive([controller, *workers]) and cluster.leftovers() == 0)


def test_without_rays_head_the_service_goes_on_for_a_while_and_then_exits(checkpoint):
    shorter = dict(RAY_gcs_rpc_server_reconnect_timeout_s="20")
    with serving(checkpoint("llama"), **shorter) as service:
        started = service.descendants()
        (head,) = [process for process in started if process.name() == "gcs_server"]
        head.kill()
        assert service.client.generate([1, 2, 3], max_tokens=20).usage.transferred_tokens == 3
        assert service.process.wait(180) != 0
        wait_for(lambda: not alive(started))
