"""Where Ray really puts the ranks, on nodes with logical GPUs."""

import json
import os

import pytest

from tests.oracle.tiny_models import prompt
from tests.support.gpu_cluster import ENVIRONMENT, gpu_cluster
from tests.support.hosts import ROOT
from tests.support.service import disagg, serving

pytestmark = pytest.mark.slow

GPUS = dict(a=set("0123"), b=set("4567"), c=set("0123"))
# Each process that imports torch leaves the environment in which it did.
RECORDER = """
import json, os, sys
def record(event, arguments):
    if event == "import" and arguments[0] == "torch":
        with open(f"{os.path.dirname(__file__)}/{os.getpid()}.json", "w") as file:
            json.dump(dict(os.environ), file)
sys.addaudithook(record)
"""


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("records")).joinpath("sitecustomize.py").write_text(RECORDER)
    return folder


@pytest.fixture(scope="module")
def ask(records):
    path = os.pathsep.join(map(str, [records, ROOT, ROOT / "kernels"]))
    with gpu_cluster(PYTHONPATH=path) as ask:
        ask("add_node", name="a", gpus=4, prefill=4)
        ask("add_node", name="b", gpus=4, visible="4,5,6,7,8", decode=4)
        yield ask


def where(ask, *workers, shared=False):
    """Each worker's nodes, a letter a rank. Every rank must see its own GPU, then its node's."""
    found = ask("where", workers=workers)
    ranks = [(node, visible.split(",")) for each in found.values() for node, visible in each]
    assert all(sorted(visible) == sorted(GPUS[node]) for node, visible in ranks)
    assert shared or len({(node, visible[0]) for node, visible in ranks}) == len(ranks)
    return ["".join(node for node, _ in found[worker]) for worker in workers]


def test_small_workers_leave_a_node_whole_for_a_large_one(ask):
    ask("serve", prefill=1, prefill_tensor_parallel=2, decode_tensor_parallel=4)
    first, decode = where(ask, "prefill-0", "decode-0")
    assert {first, decode} in ({"aa", "bbbb"}, {"bb", "aaaa"})
    ask("scale", prefill=2)
    assert where(ask, "prefill-0", "prefill-1", "decode-0") == [first, first, decode]


def test_workers_of_one_rank_share_only_what_is_left(ask):
    ask("serve", prefill=3, decode=2, decode_tensor_parallel=3)
    assert sorted(where(ask, "decode-0", "decode-1", "prefill-0")[:2]) == ["aaa", "bbb"]
    found = ask("where", workers=["prefill-0", "prefill-1", "prefill-2", "decode-0", "decode-1"])
    used = {w: {(node, visible[0]) for node, visible in ranks} for w, ranks in found.items()}
    prefill = set.union(*(used[f"prefill-{n}"] for n in range(3)))
    assert len(prefill) == 2 and not prefill & (used["decode-0"] | used["decode-1"])


def test_a_worker_spans_nodes_between_its_tensor_parallel_groups(ask):
    ask("serve", tensor_parallel=2, pipeline_parallel=3)
    (nodes,) = where(ask, "decode-0")
    assert len(nodes) == 6 and nodes[::2] == nodes[1::2]


def test_in_pools_a_worker_waits_for_a_node_and_moves_from_a_dead_one(ask):
    ask("serve", pools=True, tensor_parallel=2, decode_data_parallel=2, decode=2)
    assert where(ask, "prefill-0", "decode-0") == ["aa", "bbbb"]
    for _ in range(2):
        ask("add_node", name="c", gpus=4, decode=4)
        assert where(ask, "decode-1") == ["cccc"]
        ask("remove_node", name="c")


def test_a_service_that_joins(ask, records, checkpoint):
    ask("stop")
    folder, flags = checkpoint("llama"), ["--ray-address", ask("address"), "--tensor-parallel", 2]
    with serving(folder, *flags, "--prefill", 0, NCCL_DEBUG="WARN", **ENVIRONMENT) as service:
        assert service.client.generate(prompt(9), max_tokens=2).token_ids
        worker = service.workers()["decode-0"]
    pids = worker["pid"], *worker["follower_pids"]
    ranks = [json.loads((records / f"{pid}.json").read_text()) for pid in pids]
    assert [rank["NCCL_DEBUG"] for rank in ranks] == ["WARN"] * 2
    first, second = (rank["CUDA_VISIBLE_DEVICES"].split(",") for rank in ranks)
    assert first[0] != second[0] and set(first) == set(second) in GPUS.values()

    ports = "--grpc-port", 0, "--http-port", 0
    refused = disagg("serve", folder, *flags, *ports, "--decode", 4, **ENVIRONMENT)
    assert refused.returncode == 1 and "5 workers do not fit on 8 GPUs (4 + 4)" in refused.stderr


def test_the_only_worker_that_fits_does_both_roles(checkpoint):
    pretend = dict(RAY_OVERRIDE_RESOURCES='{"GPU": 2}', CUDA_VISIBLE_DEVICES="98,99")
    result = disagg("verify", checkpoint("llama"), "--tensor-parallel", 2, **pretend)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "both prefills and decodes" in result.stderr
    assert "no KV transfer was checked" in result.stdout and "ok  " in result.stdout
