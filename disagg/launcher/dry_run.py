"""`disagg serve --dry-run`: placement, memory and predicted speed, from config.json alone."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from disagg.cluster.packing import Nodes, pack
from disagg.cluster.placement import name_workers, place
from disagg.common import hub
from disagg.common.errors import ConfigError
from disagg.common.host_memory import available_memory
from disagg.common.layout import Layout
from disagg.common.overlay import with_overrides
from disagg.common.settings import ROLES, Role, ServeConfig
from disagg.engine.startup.memory_plan import MemoryPlan
from disagg.models.loader import read_family
from disagg.planner import report
from disagg.planner.fleets import best_fleets
from disagg.planner.hardware import GPUS, H100, Cluster
from disagg.planner.options import MOST_GPUS, PlanOptions
from disagg.planner.workers import Planner, Workload

REQUEST_TOKENS, REPLY_TOKENS = 8192, 1024


def dry_run(config: ServeConfig, options: PlanOptions) -> bool:
    """Prints the plan, and returns whether a request fits on every worker. With `options.gpus` it
    first lists the layouts that fit, and plans the best fleet unless `config` describes one."""
    config = replace(config, pools=False, pool_nodes=None)  # which node has which role is not known
    cluster, nodes = _cluster(config, options)
    document = with_overrides(
        hub.read_config(config.model, config.revision, config.download_dir), config.hf_overrides
    )
    positions = read_family(document)[1].count("max_position_embeddings")
    tokens = options.request_tokens or min(REQUEST_TOKENS, config.max_model_len or positions)
    workload = Workload(tokens, options.reply_tokens or REPLY_TOKENS, options.cached_tokens or 0)
    if workload.cached >= tokens:
        raise ConfigError(f"--cached-tokens must be below the {tokens:,} of --request-tokens")
    planner = Planner(document, config, cluster, workload)
    if options.gpus:
        best = _recommend(planner)
        if best and not _describes_a_fleet(config):
            config = best
    planners = dict.fromkeys(ROLES, planner)
    for role in ROLES:
        if (own := config.for_role(role)) != config:
            planners[role] = Planner(document, own, cluster, workload)
    fits = _plan_fleet(planners, config, nodes, options)
    if config.device != "cpu" and (fits or options.gpus):
        print("", *report.basis_lines(planner), sep="\n")
    return fits


def _cluster(config: ServeConfig, options: PlanOptions) -> tuple[Cluster, Nodes]:
    """The GPUs that the options describe; else this machine's, if the fleet would run on them; else
    as many as the fleet has ranks."""
    ranks = sum((config.most_workers(r) or config.workers(r)) * config.ranks(r) for r in ROLES)
    if ranks > MOST_GPUS:
        raise ConfigError(f"--dry-run plans at most {MOST_GPUS:,} ranks, not {ranks:,}")
    if options.gpus and config.device == "cpu":
        raise ConfigError("--gpus is not for --device cpu")
    gpu = GPUS.get((options.gpu_type or H100.name).upper())
    if not gpu:
        raise ConfigError(
            f"--gpu-type must be one of {', '.join(GPUS)}, not {options.gpu_type!r}. For another "
            "GPU, give the nearest with --gpu-memory"
        )
    own = torch.cuda.device_count() if config.device != "cpu" and torch.cuda.is_available() else 0
    if own and not options.gpu_type:
        device = torch.cuda.get_device_properties(0)
        gpu = next((known for name, known in GPUS.items() if name in device.name), gpu)
        gpu = gpu._replace(memory_bytes=device.total_memory)
    if options.gpu_memory:
        gpu = gpu._replace(memory_bytes=math.ceil(options.gpu_memory * 2**30))
    described = options.gpus, options.gpu_type, options.gpu_memory, options.gpus_per_node
    if own and not (any(described) or config.ray_address):
        return Cluster(gpu, own, own), {"here": {"GPU": own, "memory": available_memory()}}
    cluster = Cluster(gpu, options.gpus or ranks)
    cluster = cluster._replace(
        gpus_per_node=options.gpus_per_node or cluster.gpus_per_node,
        network_gbit=options.network_gbit or cluster.network_gbit,
    )
    # A node for each rank leaves room to spare, however the workers are cut.
    ample = cluster._replace(gpus=ranks * cluster.gpus_per_node)
    return cluster, (cluster if options.gpus else ample).nodes()


def _describes_a_fleet(config: ServeConfig) -> bool:
    sized = (config.prefill, config.decode) != (None, 1) or any(map(config.most_workers, ROLES))
    return sized or any(config.layout(role) != Layout() for role in ROLES)


def _recommend(planner: Planner) -> ServeConfig | None:
    """Prints the layouts that fit and the best fleets of them, and returns the very best."""
    if not (decodes := planner.workers("decode")):
        print(f"no layout fits on {planner.cluster.gpus} x {planner.cluster.gpu.name}\n")
        return None
    print(*report.layout_lines(planner, decodes), "", sep="\n")
    prefills = planner.workers("prefill") if planner.config.host_cache_gib else decodes
    fleets = best_fleets(planner, prefills, decodes)
    print(*report.fleet_lines(planner, fleets), "", sep="\n")
    return fleets[0].settings(planner)


def _plan_fleet(
    planners: Mapping[Role, Planner], config: ServeConfig, nodes: Nodes, options: PlanOptions
) -> bool:
    """Places the fleet as `disagg serve` would, and describes a worker of each role."""
    config, demands, warnings = place(config, nodes)
    for warning in warnings:
        print(f"warning: {warning}")
    located = pack(demands, nodes, name_workers({role: config.workers(role) for role in ROLES}))
    tokens, plans, workers = planners["decode"].workload.prompt, {}, {}
    for role in filter(config.workers, ROLES):
        planner, share, ranks = planners[role], demands[role].share.gpus, located[f"{role}-0"]
        memory = int(planner.cluster.gpu.memory_bytes * (share or 1))
        plan = plans[role] = planner.memory_plan(
            config.layout(role), role, memory if share or options.gpu_memory else None
        )
        print(f"{role}: workers {config.workers(role)}, ranks in each {config.ranks(role)}")
        if share:
            spanned = len({rank.node for rank in ranks})
            each = "a GPU" if share == 1 else f"{share:g} of a GPU"
            print(f"  {plan.layout} on {spanned} node{'s' * (spanned > 1)}, with {each} a rank")
        _describe(plan, tokens)
        if share == 1 and not plan.obstacle:
            workers[role] = planner.worker(plan, [rank.node for rank in ranks])
            print(f"  {report.worker_line(workers[role])}")
    moved = plans["decode"].moved_bytes if config.workers("prefill") else 0
    print(f"a prompt of {tokens:,} tokens moves {_size(moved)}")
    if sender := workers.get("prefill"):
        print(f"  predicted: {sender.kv_bandwidth / 1e9:.2f} GB/s from each busy prefill worker")
    return not any(plan.obstacle for plan in plans.values())


def _describe(plan: MemoryPlan, tokens: int) -> None:
    dtype = str(plan.dtype).removeprefix("torch.")
    rows = {
        "memory": _size(plan.memory_bytes),
        "weights": f"{_size(plan.weight_bytes)}, computing in {dtype}",
        "activations": f"{_size(plan.working_bytes)}, estimated",
        "KV cache a token": _size(plan.token_bytes),
        "state a request": _size(plan.state_bytes),
        f"{tokens:,} tokens": _size(plan.request_bytes),
        "cache and state": f"{_size(plan.cache_bytes)}, "
        f"for {plan.cache_tokens:,} tokens, {plan.slots} requests "
        f"and {plan.snapshots} state snapshots",
    }
    if plan.host_bytes:
        rows["host memory"] = _size(plan.host_bytes)
    print("  on each rank:")
    for name, value in rows.items():
        print(f"    {name:18}{value}")
    if (groups := plan.layout.data) > 1:
        print(f"  its {groups} groups hold {groups * plan.cache_tokens:,} tokens in all")
    print(f"  does not fit: {plan.obstacle}" if plan.obstacle else "  fits")


def _size(count: int) -> str:
    power = min(3, max(count.bit_length() - 1, 0) // 10)
    if not power:
        return f"{count:,} bytes"
    return f"{count / 1024**power:,.1f} {'KMG'[power - 1]}iB ({count:,} bytes)"
