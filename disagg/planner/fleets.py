"""Fleets of the workers that fit, and which of them to recommend."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from disagg.cluster.placement import can_place
from disagg.common.settings import ServeConfig
from disagg.planner.workers import Planner, Worker

TOKEN_SECONDS = 0.05  # a worker is loaded until the mean time between a request's tokens is this
PATIENCE = 2  # a first token may take so many times as long as the quickest layout's


class Fleet(NamedTuple):
    """With no prefill workers, `prefill` is `decode`."""

    prefills: int
    prefill: Worker
    decodes: int
    decode: Worker
    requests_per_second: float

    def settings(self, planner: Planner) -> ServeConfig:
        return planner.fleet(self.prefills, self.prefill.layout, self.decodes, self.decode.layout)


def best_fleets(
    planner: Planner, prefills: Sequence[Worker], decodes: Sequence[Worker]
) -> list[Fleet]:
    """The best with prefill workers and the best without, if there are such; the better first."""
    gpus, nodes = planner.cluster.gpus, planner.cluster.nodes()

    def spans_nodes(worker: Worker) -> bool:
        """Its times then rest most on the assumed network, and placement warns of it."""
        return worker.layout.tensor > planner.cluster.gpus_per_node

    _, quickest = min((spans_nodes(worker), worker.prefill.first_token) for worker in decodes)

    def merit(fleet: Fleet) -> tuple[bool, bool, float]:
        within_nodes = not (spans_nodes(fleet.prefill) or spans_nodes(fleet.decode))
        quick = fleet.prefill.prefill.first_token <= PATIENCE * quickest
        return within_nodes, quick, fleet.requests_per_second

    def best(fleets: Iterable[Fleet]) -> list[Fleet]:
        for fleet in sorted(fleets, key=merit, reverse=True):
            if can_place(fleet.settings(planner), nodes):  # the right nodes, not just enough GPUs
                return [fleet]
        return []

    found = best(_colocated(decodes, gpus)) + best(_disaggregated(prefills, decodes, gpus))
    return sorted(found, key=merit, reverse=True)


def request_rate(worker: Worker, prefill_seconds: float) -> float:
    """Requests a second of a decode worker, all of whose requests wait so long for each prompt."""
    reply = worker.workload.reply

    def token_seconds(requests: int) -> float:
        return worker.step_seconds(requests) + requests * prefill_seconds / reply

    requests = max(1, bisect(range(1, worker.requests + 1), TOKEN_SECONDS, key=token_seconds))
    return requests / (reply * token_seconds(requests))


def _colocated(workers: Sequence[Worker], gpus: int) -> Iterator[Fleet]:
    for worker in workers:
        rate = request_rate(worker, worker.prefill.beside_decodes)
        for count in range(1, gpus // worker.layout.ranks + 1):
            yield Fleet(0, worker, count, worker, count * rate)


def _disaggregated(
    prefills: Sequence[Worker], decodes: Sequence[Worker], gpus: int
) -> Iterator[Fleet]:
    rates = [(worker, request_rate(worker, 0)) for worker in decodes]
    for first, (second, rate) in product(prefills, rates):
        for count in range(1, (gpus - first.layout.ranks) // second.layout.ranks + 1):
            feeding = (gpus - count * second.layout.ranks) // first.layout.ranks
            least = min(feeding / first.prefill.at_full_load, count * rate)
            yield Fleet(feeding, first, count, second, least)
