"""The planner's tables."""

from collections.abc import Iterable, Iterator, Sequence

from disagg.common.layout import Layout
from disagg.planner.fleets import TOKEN_SECONDS, Fleet
from disagg.planner.hardware import H100, LINK_EFFICIENCY
from disagg.planner.workers import Planner, Worker

GRPC_BANDWIDTH = 1.5e9  # between two processes, as measured in docs/performance.md


def layout_lines(planner: Planner, workers: Sequence[Worker]) -> Iterator[str]:
    cluster, (prompt, _, cached) = planner.cluster, planner.workload
    hit = f", {cached:,} of them cached" if cached else ""
    yield (
        f"workers that fit on {cluster.gpus} x {cluster.gpu.name}, up to {cluster.gpus_per_node} a "
        f"node, with predictions for prompts of {prompt:,} tokens{hit}:"
    )
    head = "layout", "GPUs", "KV cache", "requests", "first token", "step of 1", "full step"
    yield from _table([(*head, "KV transfer"), *map(_layout_row, workers)])


def fleet_lines(planner: Planner, fleets: Sequence[Fleet]) -> Iterator[str]:
    yield (
        f"the best fleets, with predictions for replies of {planner.workload.reply:,} tokens at up "
        f"to {TOKEN_SECONDS * 1e3:g} ms each:"
    )
    yield from _table([("fleet", "requests/s", "KV transfer"), *map(_fleet_row, fleets)])
    yield f"recommended: {flags(fleets[0])}"


def worker_line(worker: Worker) -> str:
    *_, first_token, one, full, _ = _layout_row(worker)
    return (
        f"predicted: first token {first_token}; a step {one} with 1 request, "
        f"and {full} with {worker.requests:,}"
    )


def basis_lines(planner: Planner) -> Iterator[str]:
    """What the predictions rest on."""
    (gpu, _, _, network), config = planner.cluster, planner.config
    scaled = "" if gpu.name == H100.name else f", scaled by the {gpu.name}'s data sheet"
    yield "times and rates are predictions, not measurements: see docs/planning.md"
    yield f"  kernels: as measured on one H100{scaled}"
    yield (
        f"  links: assumed to reach {LINK_EFFICIENCY:.0%} of {gpu.link / 1e9:g} GB/s within a "
        f"node, and of {network:g} Gbit/s a GPU between nodes"
    )
    yield f"  KV transfer: gRPC has moved {GRPC_BANDWIDTH / 1e9:g} GB/s between two ranks"
    unmodelled = {
        "--speculative-tokens": config.speculative_tokens,
        "--host-cache-gib": config.host_cache_gib,
        "--dtype float32": config.dtype == "float32",
        "the choice of kernels": config.kernel or config.kernels != "auto",
    }
    if any(unmodelled.values()):
        yield f"  the times leave out {' and '.join(filter(unmodelled.get, unmodelled))}"


def flags(fleet: Fleet) -> str:
    """The flags that start it."""
    first, second = fleet.prefill.layout, fleet.decode.layout
    layouts = {"": second} if first == second else {"prefill-": first, "decode-": second}
    words = [f"--prefill {fleet.prefills} --decode {fleet.decodes}"]
    for prefix, layout in layouts.items():
        for kind, size, default in zip(Layout._fields, layout, Layout(), strict=True):
            if size != default:
                words.append(f"--{prefix}{kind}-parallel" + f" {size}" * (kind != "expert"))
    return " ".join(words)


def _layout_row(worker: Worker) -> tuple[str, ...]:
    times = worker.prefill.first_token, *map(worker.step_seconds, (1, worker.requests))
    return (
        str(worker.layout),
        *(f"{n:,}" for n in (worker.layout.ranks, worker.cache_tokens, worker.requests)),
        *(f"{1e3 * seconds:,.{int(seconds < 0.1)}f} ms" for seconds in times),
        f"{worker.kv_bandwidth / 1e9:.2f} GB/s",
    )


def _fleet_row(fleet: Fleet) -> tuple[str, ...]:
    rate, name = fleet.requests_per_second, f"{fleet.decodes} of {fleet.decode.layout}"
    if not fleet.prefills:
        return f"{name}, in both roles", f"{rate:,.2f}", "none"
    name = f"prefill {fleet.prefills} of {fleet.prefill.layout}, decode {name}"
    return name, f"{rate:,.2f}", f"{rate * fleet.decode.moved_bytes / 1e9:.2f} GB/s"


def _table(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)])
