"""`disagg serve --fleet-name` on a Ray cluster that outlives it."""

import shutil
import signal

import pytest

from tests.support.ray_cluster import ray_cluster
from tests.support.service import disagg, serving, wait_for

pytestmark = pytest.mark.faults


def test_a_named_fleet_is_taken_over_until_ctrl_c(checkpoint, tmp_path):
    first = shutil.copytree(checkpoint("llama"), tmp_path / "first")
    (tmp_path / "secret").write_text("s" * 32)
    secret = "--cluster-secret-file", tmp_path / "secret"
    with ray_cluster() as cluster:
        flags = *cluster.flags, *secret, "--fleet-name", "ours", "--prefill", 0
        with serving(first, *flags, **cluster.environment) as service:
            address = "--address", service.http_address
            result = disagg("restart", "--model", checkpoint("qwen3"), *address, *secret)
            assert f"new requests go to {checkpoint('qwen3')}" in result.stdout, result
            (worker,) = service.workers().values()
        shutil.rmtree(first)
        with serving(first, *flags, **cluster.environment) as service:
            assert [each["pid"] for each in service.workers().values()] == [worker["pid"]]
            assert service.client.model_info().model_type == "qwen3"
            assert len(service.client.generate([1, 2], max_tokens=3).token_ids) == 3
            service.process.send_signal(signal.SIGINT)
            assert service.process.wait(60) == 0
        wait_for(lambda: not cluster.leftovers())
