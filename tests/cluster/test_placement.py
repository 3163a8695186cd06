"""Placement as a pure function, with no Ray."""

import random
from collections import Counter

import pytest

from disagg.cluster.packing import Share, pack
from disagg.cluster.placement import check_resize, name_workers, place
from disagg.cluster.process import forwarded_variables
from disagg.common.errors import ConfigError
from disagg.common.settings import ROLES, ServeConfig

POOLS = dict(ray_address="auto", pools=True)


def cluster(*nodes):
    """Nodes a, b, c..., from their GPU counts or their resources."""
    nodes = [{"GPU": node} if isinstance(node, int) else node for node in nodes]
    return {chr(97 + n): {"CPU": 8, "memory": 512 << 30} | node for n, node in enumerate(nodes)}


def locate(nodes, **settings):
    config, demands, _ = place(ServeConfig("m", **settings), nodes)
    return pack(demands, nodes, name_workers({role: config.workers(role) for role in ROLES}))


def on_nodes(*nodes, **settings):
    """Each worker's nodes, a letter a rank."""
    located = locate(cluster(*nodes), **settings)
    return {name: "".join(rank.node for rank in ranks) for name, ranks in located.items()}


def shares(*nodes, threads_per_core=1, **settings):
    demands = place(ServeConfig("m", **settings), cluster(*nodes), threads_per_core).demands
    return [demands[role].share for role in ROLES]


def gpus(*nodes, **settings):
    return [share.gpus for share in shares(*nodes, **settings)]


def warnings(*nodes, **settings):
    return "\n".join(place(ServeConfig("m", **settings), cluster(*nodes)).warnings)


def test_the_only_worker_that_fits_does_both_roles():
    assert locate(cluster(8), tensor_parallel=8) == {"decode-0": [("a", n) for n in range(8)]}
    assert "both prefills and decodes" in warnings(8, tensor_parallel=8)
    assert list(on_nodes(8, 8, tensor_parallel=8, data_parallel=2)) == ["decode-0"]
    assert list(on_nodes(8, decode_tensor_parallel=8)) == ["decode-0"]
    assert not warnings(8, tensor_parallel=4) and not warnings(8, tensor_parallel=8, prefill=0)


@pytest.mark.parametrize(
    ("nodes", "settings", "named"),
    [
        ([8], dict(prefill=1), "2 workers do not fit on 8 GPUs: 1 prefill of TP8 and 1 decode"),
        ([8], dict(prefill=1), ": --prefill 0 --decode 1; --tensor-parallel 4 in place"),
        ([8], dict(prefill_tensor_parallel=4), "1 prefill of TP4 and 1 decode of TP8"),
        ([8, 8], dict(decode=2), ": --prefill 1 --decode 1; --prefill 0 --decode 2; --tensor"),
        ([8, 8], dict(max_decode=2), "3 workers do not fit on 16 GPUs (8 + 8)"),
        ([12, 12], dict(decode=2), "3 workers do not fit"),  # without cutting a group in two
        ([8], dict(decode=10**12), "cannot divide a GPU among more than 10,000"),
    ],
)
def test_too_many_workers_are_refused_with_what_would_fit(nodes, settings, named):
    with pytest.raises(ConfigError) as refusal:
        on_nodes(*nodes, tensor_parallel=8, **settings)
    assert named in str(refusal.value)


def test_a_worker_is_cut_only_where_it_must_be():
    small_first = on_nodes(8, 8, prefill=2, prefill_tensor_parallel=4, decode_tensor_parallel=8)
    assert small_first == {"decode-0": "a" * 8, "prefill-0": "bbbb", "prefill-1": "bbbb"}
    stages = dict(prefill=0, tensor_parallel=4, pipeline_parallel=4)
    assert on_nodes(8, 8, 4, **stages) == {"decode-0": "a" * 8 + "b" * 8}
    assert on_nodes(4, 8, 4, **stages) == {"decode-0": "b" * 8 + "aaaacccc"}
    assert on_nodes(8, 8, tensor_parallel=16) == {"decode-0": "a" * 8 + "b" * 8}
    assert "span nodes" in warnings(8, 8, tensor_parallel=16) and not warnings(8, 8, **stages)


def test_ranks_of_one_worker_share_gpus_only_if_they_outnumber_them():
    assert gpus(1, tensor_parallel=2) == [0.25, 0.25] and "share" in warnings(1, tensor_parallel=2)
    assert gpus(2, tensor_parallel=4, prefill=0)[1] == 0.5
    assert gpus(2, tensor_parallel=2)[1] == 1


def test_workers_of_one_rank_divide_the_gpus_that_are_left():
    assert gpus(2) == [1, 1] and gpus(1) == [0.5, 0.5] and not warnings(1)
    assert gpus(1, decode=2) == gpus(2, max_decode=5) == [0.3333, 0.3333]
    assert gpus(6, prefill=4, decode_tensor_parallel=4) == [0.5, 1]
    assert sorted(on_nodes(4, 4).values()) == ["a", "b"]


def test_on_cpus():
    assert shares(1, device="cpu", decode=2) == shares(0, decode=2) == [Share(0, 4)] * 2
    assert on_nodes(0, 0, tensor_parallel=2) == {"prefill-0": "aa", "decode-0": "bb"}
    with pytest.raises(ConfigError, match="no GPU"):
        shares(0, device="cuda")


def test_in_pools_ranks_divide_the_most_crowded_node():
    roomy, both = {"GPU": 8, "CPU": 64, "decode": 8}, {"GPU": 1, "prefill": 1, "decode": 1}
    assert gpus(0, roomy, {"GPU": 1, "prefill": 1}, **POOLS) == [1, 1]
    assert gpus(0, roomy, both, **POOLS) == [0.5, 0.5]
    assert gpus({"GPU": 1, "prefill": 2, "decode": 2}, tensor_parallel=2, **POOLS) == [0.25] * 2
    assert shares(0, roomy, device="cpu", threads_per_core=2, **POOLS)[1] == Share(0, 4)
    with pytest.raises(ConfigError, match="no GPU on 1 of the pools' 2 nodes"):
        shares(roomy, {"prefill": 1}, **POOLS)


def test_in_pools_workers_wait_for_nodes_unless_none_will_come():
    nodes, wide = [{"GPU": 8, "prefill": 8}, {"GPU": 8, "decode": 8}], dict(tensor_parallel=8)
    wide |= dict(prefill=1, decode_data_parallel=2, **POOLS)
    assert on_nodes(*nodes, **wide) == {"prefill-0": "a" * 8} and gpus(*nodes, **wide) == [1, 1]
    assert on_nodes(*nodes, nodes[1], **wide)["decode-0"] == "b" * 8 + "c" * 8
    with pytest.raises(ConfigError, match="2 workers do not fit"):
        on_nodes(*nodes, pool_nodes=2, **wide)


def test_scaling_is_refused_only_where_no_node_can_join():
    nodes, three = cluster(8), dict(prefill=1, decode=2)
    private = place(ServeConfig("m", tensor_parallel=4), nodes)
    check_resize(private, nodes, dict(prefill=0, decode=2))
    with pytest.raises(ConfigError, match=r"3 workers do not fit.*; --prefill 0 --decode 2$"):
        check_resize(private, nodes, three)
    with pytest.raises(ConfigError, match="--max-decode"):
        check_resize(place(ServeConfig("m"), cluster(1)), cluster(1), three)
    joined = ServeConfig("m", tensor_parallel=4, max_decode=4, ray_address="auto")
    check_resize(place(joined, nodes), nodes, three)


def test_a_new_worker_goes_around_those_that_run():
    nodes = cluster(8, 8)
    demands = place(ServeConfig("m", tensor_parallel=4), nodes).demands
    workers = name_workers(dict(prefill=1, decode=1))
    assert pack(demands, nodes, workers, {"decode-0": ["b"]})["prefill-0"][0] == ("b", 4)


def test_host_caches_count_against_their_nodes_memory():
    assert on_nodes(8, tensor_parallel=8, host_cache_gib=64)
    with pytest.raises(ConfigError, match=r"8 or more of those and 512.0 GiB .* at most 64"):
        on_nodes(8, tensor_parallel=8, host_cache_gib=65)
    with pytest.raises(ConfigError, match=r"--host-cache-gib 100 .* --prefill 0 --decode 1"):
        on_nodes(8, tensor_parallel=4, prefill=0, decode=2, host_cache_gib=100)


def test_any_fleet_that_is_placed_keeps_the_rules():
    rng, placed = random.Random(0), 0
    for _ in range(500):
        sizes = [rng.choice([1, 2, 4, 6, 8]) for _ in range(rng.randint(1, 5))]
        settings = dict(prefill=rng.randint(0, 2), decode=rng.randint(1, 3))
        for role in ROLES:
            settings[f"{role}_tensor_parallel"] = rng.choice([1, 1, 2, 4, 8])
            settings[f"{role}_{rng.choice(['data', 'pipeline'])}_parallel"] = rng.choice([1, 1, 2])
        config, nodes = ServeConfig("m", **settings), cluster(*sizes)
        try:
            located, demands = locate(nodes, **settings), place(config, nodes).demands
        except ConfigError as error:
            assert "These would" in str(error)
            continue
        placed += 1
        assert len(located) == config.prefill + config.decode
        crowded = any(config.workers(r) and config.ranks(r) > sum(sizes) for r in ROLES)
        load = Counter()
        for name, ranks in located.items():
            role = name.partition("-")[0]
            tensor = config.layout(role).tensor
            assert len(ranks) == config.ranks(role)
            assert crowded or len(set(ranks)) == len(ranks)
            groups = [{r.node for r in ranks[n : n + tensor]} for n in range(0, len(ranks), tensor)]
            assert crowded or tensor > max(sizes) or all(len(group) == 1 for group in groups)
            for rank in ranks:
                assert rank.gpu < nodes[rank.node]["GPU"]
                load[rank] += demands[role].share.gpus
        assert max(load.values()) <= 1 + 1e-9
    assert placed > 200


def test_which_variables_reach_the_ranks():
    ours = dict(NCCL_IB_HCA="mlx5", TORCH_NCCL_BLOCKING_WAIT="1", PYTORCH_ALLOC_CONF="x")
    others = dict(NCCL_HOSTID="a", CUDA_VISIBLE_DEVICES="0", HF_TOKEN="t", DISAGG_API_KEY="k")
    assert forwarded_variables(ours | others) == ours
