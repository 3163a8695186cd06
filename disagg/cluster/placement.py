"""Placement: which GPUs each worker gets, as a pure function of the settings and the nodes.

`disagg serve`, `disagg scale` and `--dry-run` all ask it. docs/planning.md states its rules.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from disagg.cluster.packing import GPU_PARTS, Demand, Nodes, Share, pack, room
from disagg.common.errors import ConfigError
from disagg.common.layout import Layout
from disagg.common.settings import ROLES, Role, ServeConfig

MOST_CPU_THREADS = 16

Counts = Mapping[Role, int]  # of workers


class Placement(NamedTuple):
    """A fleet's demands, which hold for as long as it runs."""

    config: ServeConfig  # with no prefill worker, if the decode worker must do both roles
    demands: Mapping[Role, Demand]
    warnings: tuple[str, ...] = ()


def place(config: ServeConfig, nodes: Nodes, threads_per_core: int = 1) -> Placement:
    """Divides the nodes among the workers. If they do not fit, and are not to wait for more nodes,
    a ConfigError names the flags that would."""
    nodes = _in_pools(nodes) if config.pools else nodes
    _check_host_cache(config, nodes)
    if demands := _divide(config, nodes, threads_per_core):
        return Placement(config, demands, tuple(_warnings(config, demands)))
    alone = replace(config, prefill=0)
    if _prefill_is_unasked(config) and (demands := _divide(alone, nodes, threads_per_core)):
        both = (
            f"there is room for only one {config.layout('decode')} worker on {_describe(nodes)}, "
            "so it both prefills and decodes, as with --prefill 0"
        )
        return Placement(alone, demands, (both, *_warnings(alone, demands)))
    asked = _asked(config)
    options = "; ".join(dict.fromkeys(_alternatives(config, nodes)))
    raise ConfigError(
        f"{_do_not_fit(config, asked, nodes)}. "
        + (f"These would, memory permitting: {options}" if options else "Add nodes")
    )


def can_place(config: ServeConfig, nodes: Nodes) -> bool:
    """Whether these very workers fit. It is quicker than a refusal, which looks for advice."""
    return _divide(config, nodes, 1) is not None


def check_resize(placement: Placement, nodes: Nodes, counts: Counts) -> None:
    """Refuses to scale a running fleet past its nodes, unless more may join: on a cluster that
    can grow, a waiting worker is what makes Ray's autoscaler add one."""
    config, demands, _ = placement
    if _may_grow(config) or _fits(demands, nodes, counts):
        return
    nodes = _in_pools(nodes) if config.pools else nodes
    options = "; ".join(_fewer_workers(demands, nodes, counts))
    advice = f". These would: {options}" if options else ""
    if any(demand.ranks == 1 for demand in demands.values()):
        advice += ". Start with --max-prefill or --max-decode to divide the GPUs among more"
    raise ConfigError(_do_not_fit(config, counts, nodes) + advice)


def name_workers(counts: Counts) -> dict[str, Role]:
    return {f"{role}-{n}": role for role in ROLES for n in range(counts[role])}


def _divide(config: ServeConfig, nodes: Nodes, threads_per_core: int) -> dict[Role, Demand] | None:
    """The demands with the largest bundles that fit, if any do."""
    shares = _shares(config, nodes, threads_per_core)
    choices = [_demands(config, role, shares[role], nodes) for role in ROLES]
    for pair in product(*reversed(choices)):  # decoding suffers more from a split, so it is last
        demands = dict(zip(reversed(ROLES), pair, strict=True))
        if _waits_for_nodes(config) or _fits(demands, nodes, _asked(config)):
            return demands
    return None


def _demands(config: ServeConfig, role: Role, share: Share, nodes: Nodes) -> list[Demand]:
    """The ways to cut a worker into equal bundles, largest first. A tensor-parallel group is cut
    only if no node can hold it."""
    ranks, tensor = config.ranks(role), config.layout(role).tensor
    others: dict[str, float] = {role: 1} if config.pools else {}
    if role == "decode" and config.host_cache_gib:
        others["memory"] = config.host_cache_gib << 30
    single = Demand(ranks, 1, share, others)
    if 0 < share.gpus < 1:  # Ray has no bundles of 1.5 GPUs
        return [single]
    # A pool may have no node yet, if its role starts with no worker.
    largest = max(room(single, node) for node in nodes.values()) or tensor
    sizes = [n for n in range(ranks, 0, -1) if ranks % n == 0 and n <= largest]
    sizes = [n for n in sizes if (n % tensor if tensor <= largest else tensor % n) == 0]
    return [single._replace(bundle=size) for size in sizes]


def _shares(config: ServeConfig, nodes: Nodes, threads_per_core: int) -> dict[Role, Share]:
    """Each rank's part of a GPU. It is a whole one in a worker of several ranks, unless some worker
    has more ranks than there are GPUs. Other ranks divide the GPUs that are left."""
    gpus = [int(node.get("GPU", 0)) for node in nodes.values()]
    if config.device == "cpu" or (config.device == "auto" and not any(gpus)):
        return dict.fromkeys(ROLES, Share(0, _cpu_threads(config, nodes, threads_per_core)))
    if config.pools and not all(gpus):
        raise ConfigError(
            f"--device {config.device}: Ray finds no GPU on {gpus.count(0)} of the pools' "
            f"{len(gpus)} nodes"
        )
    if not any(gpus):
        raise ConfigError("--device cuda: Ray finds no GPU")
    # What is divided, as GPUs and the ranks that they take: each node of a pool, or the cluster.
    lots = list(nodes.values())
    if not config.pools:
        lots = [{"GPU": sum(gpus), **{role: _most_ranks(config, role) for role in ROLES}}]

    def outnumbers_gpus(role: Role) -> bool:
        own = [lot for lot in lots if lot.get(role)]
        too_few = config.ranks(role) > sum(lot["GPU"] for lot in own)
        return too_few and any(lot[role] > lot["GPU"] for lot in own)

    crowded = any(map(outnumbers_gpus, ROLES))
    whole = [role for role in ROLES if config.ranks(role) > 1 and not crowded]

    def ranks_a_gpu(lot: Mapping[str, float]) -> int:
        left = max(1, lot["GPU"] - sum(lot.get(role, 0) for role in whole))
        return math.ceil(sum(lot.get(role, 0) for role in ROLES if role not in whole) / left)

    part = GPU_PARTS // max(1, *map(ranks_a_gpu, lots)) / GPU_PARTS
    if not part:
        raise ConfigError(f"Ray cannot divide a GPU among more than {GPU_PARTS:,} ranks")
    return {role: Share(1 if role in whole else part, 1) for role in ROLES}


def _cpu_threads(config: ServeConfig, nodes: Nodes, threads_per_core: int) -> int:
    cores = [(node, node.get("CPU", 1) // threads_per_core) for node in nodes.values()]
    if config.pools:
        threads = min(count // sum(node.get(role, 0) for role in ROLES) for node, count in cores)
    else:  # a lone request keeps one role busy at a time, so the roles share the same cores
        threads = max(count for _, count in cores) // max(_most_ranks(config, r) for r in ROLES)
    return max(1, min(int(threads), MOST_CPU_THREADS))


def _check_host_cache(config: ServeConfig, nodes: Nodes) -> None:
    """Refuses host caches that together outgrow the nodes' memory, which for Ray is the
    container's. Otherwise the decode ranks would quietly be spread over more nodes, or not fit."""
    if not (gib := config.host_cache_gib):
        return
    hosts = [node for node in nodes.values() if node.get("decode") or not config.pools]
    hosts = [node for node in hosts if node.get("GPU")] or hosts
    memory, tensor = max(n.get("memory", 0) for n in hosts) / 2**30, config.layout("decode").tensor
    together = min(tensor, int(max(n.get("GPU") or n.get("decode") or tensor for n in hosts)))
    if together * gib > memory:
        raise ConfigError(
            f"--host-cache-gib {gib} is for each decode rank, and a node has {together} or more of "
            f"those and {memory:,.1f} GiB of memory: give at most {int(memory // together)}"
        )


def _fits(demands: Mapping[Role, Demand], nodes: Nodes, counts: Counts) -> bool:
    for role, demand in demands.items():  # at once, however large the counts
        if counts[role] * demand.ranks > sum(room(demand, node) for node in nodes.values()):
            return False
    return len(pack(demands, nodes, name_workers(counts))) == sum(counts.values())


def _asked(config: ServeConfig) -> dict[Role, int]:
    """The workers that must fit now. The autoscaler's count too, if no node can be added."""
    grows = _may_grow(config)
    return {r: config.workers(r) if grows else _most_workers(config, r) for r in ROLES}


def _most_workers(config: ServeConfig, role: Role) -> int:
    return config.most_workers(role) or config.workers(role)


def _most_ranks(config: ServeConfig, role: Role) -> int:
    return _most_workers(config, role) * config.ranks(role)


def _may_grow(config: ServeConfig) -> bool:
    return bool(config.ray_address) and not config.pool_nodes


def _waits_for_nodes(config: ServeConfig) -> bool:
    return config.pools and not config.pool_nodes


def _in_pools(nodes: Nodes) -> Nodes:
    return {name: node for name, node in nodes.items() if any(role in node for role in ROLES)}


def _prefill_is_unasked(config: ServeConfig) -> bool:
    """Whether the fleet is the default pair, and no flag speaks of its prefill worker."""
    flags = "max_prefill", *(f"prefill_{kind}_parallel" for kind in Layout._fields)
    unasked = config.prefill is None and not any(getattr(config, flag) for flag in flags)
    return unasked and _most_workers(config, "decode") == 1


def _warnings(config: ServeConfig, demands: Mapping[Role, Demand]) -> Iterator[str]:
    for role in ROLES:
        demand, layout = demands[role], config.layout(role)
        if not (_most_workers(config, role) and demand.share.gpus and layout.ranks > 1):
            continue
        if demand.share.gpus < 1:
            yield (
                f"the {layout.ranks} ranks of a {role} worker share GPUs, {demand.share.gpus:g} of "
                "one each, since a worker has more ranks than there are GPUs. That is correct, and "
                "far slower than a layout with fewer ranks"
            )
        elif demand.bundle < layout.tensor:
            yield (
                f"a {role} worker's {layout.tensor} tensor-parallel ranks span nodes, so every "
                "layer's all-reduces cross the network. --data-parallel or --pipeline-parallel "
                f"with --tensor-parallel {demand.bundle} would keep them within a node"
            )


def _do_not_fit(config: ServeConfig, counts: Counts, nodes: Nodes) -> str:
    each = " and ".join(f"{counts[r]} {r} of {config.layout(r)}" for r in ROLES if counts[r])
    total = sum(counts.values())
    subject = f"{total} workers do" if total > 1 else "1 worker does"
    text = f"{subject} not fit on {_describe(nodes)}: {each}"
    if gib := config.host_cache_gib:
        text += f", with --host-cache-gib {gib} for each decode rank"
    return text


def _describe(nodes: Nodes) -> str:
    gpus = [int(node["GPU"]) for node in nodes.values() if node.get("GPU")]
    if not gpus:
        return f"{len(nodes)} node{'s' * (len(nodes) != 1)}"
    each = f" ({' + '.join(map(str, gpus))})" if len(gpus) > 1 else ""
    return f"{sum(gpus)} GPU{'s' * (sum(gpus) > 1)}{each}"


def _alternatives(config: ServeConfig, nodes: Nodes) -> Iterator[str]:
    """Flags that fit: fewer workers of the same layouts, or as many with fewer ranks."""
    shares = _shares(config, nodes, 1)
    smallest = {role: _demands(config, role, shares[role], nodes)[-1] for role in ROLES}
    yield from _fewer_workers(smallest, nodes, _asked(config))
    gpus = int(sum(node.get("GPU", 0) for node in nodes.values()))
    for tensor in (2**power for power in reversed(range(gpus.bit_length()))):
        if _divide(config.with_layouts(Layout(tensor), Layout(tensor)), nodes, 1):
            yield f"--tensor-parallel {tensor} in place of the parallel sizes given"
            return


def _fewer_workers(demands: Mapping[Role, Demand], nodes: Nodes, asked: Counts) -> Iterator[str]:
    """The largest fleets that fit: with as many prefill workers as can be, then with none."""

    def most(role: Role, counts: Counts) -> dict[Role, int]:
        count = counts[role]
        while count < limits[role] and _fits(demands, nodes, {**counts, role: count + 1}):
            count += 1
        return {**counts, role: count}

    limits = dict(asked)
    paired = most("decode", most("prefill", {"prefill": 0, "decode": 1}))
    limits["decode"] = sum(asked.values())
    fleets = [paired] * bool(paired["prefill"]) + [most("decode", {"prefill": 0, "decode": 1})]
    yield from (_flags(counts) for counts in fleets if _fits(demands, nodes, counts))


def _flags(counts: Counts) -> str:
    return " ".join(f"--{role} {counts[role]}" for role in ROLES)
