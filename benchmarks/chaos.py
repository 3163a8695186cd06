"""Kills and freezes the processes of a 2 + 2 fleet under load, and checks every token.

python benchmarks/chaos.py [--requests 2000] [--faults 36] [--tensor-parallel 1] [--seed 0]
python benchmarks/chaos.py --hosts --kv-transport nixl

With --hosts, as root, the fleet spans three network namespaces. Their links delay and lose frames,
and are cut and mended between the other faults.

Exits 1 on a wrong, lost or hung request, a page or slot that is not back, a process that is left
over, or memory that grew.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, get_args

import grpc
import psutil

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import hosts
from benchmarks.service import PATIENCE_SECONDS, Service, Status, serving
from benchmarks.switch import Switch
from disagg.client import AsyncClient, Options, RequestError
from disagg.common.metrics import Transport
from disagg.models.toy import write_toy_model

CONCURRENCY = 16
CANCEL_EVERY = 10
# Small enough that requests queue, prompts take several chunks, and the cache preempts.
FLEET = "--prefill=2 --decode=2 --device=cpu --dtype=float32 --page-size=16 --chunk-size=64"
FLEET += " --cache-tokens=640 --max-seqs=8"
# Memory is flat if no kind of process grows by more than this.
MEMORY_GROWTH = 0.1
WORKER_FAULTS_A_CONTROLLER_KILL = 9
# The prompts repeat, so with room for them all on the host few would cross the network.
FLEET_ON_HOSTS = [*hosts.FLAGS, "--prefix-cache-host-gib=0.002"]


class Partition(NamedTuple):
    links: list[tuple[int, int]]  # between hosts
    seconds: float


_SECOND, _THIRD = [(0, 1), (1, 2)], [(0, 2), (1, 2)]
# In turn. 3 s is within gRPC's keepalive, 15 s past it, and in 90 s Ray gives a node up.
PARTITIONS = [
    Partition(_SECOND, 15),
    Partition([(1, 2)], 15),  # only the workers can tell
    Partition(_THIRD, 3),
    Partition([(0, 2)], 15),
    Partition(_SECOND, 90),
    Partition([(0, 1)], 15),
    Partition(_SECOND, 3),
    Partition(_THIRD, 15),
]


class Case(NamedTuple):
    prompt: list[int]
    options: Options
    expected: list[int]


async def make_cases(client: AsyncClient, rng: random.Random, count: int) -> list[Case]:
    """Each is answered alone by the undisturbed fleet. Half are greedy."""
    vocab_size, cases = (await client.model_info()).vocab_size, []
    for number in range(count):
        prompt = rng.choices(range(vocab_size), k=rng.randint(1, 200))
        options = Options(max_tokens=rng.randint(1, 48), temperature=0, ignore_eos=True)
        if number % 2:
            options |= Options(temperature=0.9, top_p=0.9, seed=number, repetition_penalty=1.2)
        cases.append(Case(prompt, options, (await client.generate(prompt, **options)).token_ids))
    return cases


class Traffic:
    def __init__(self, client: AsyncClient, cases: list[Case], rng: random.Random) -> None:
        self.outcomes: Counter[str] = Counter()
        self.longest_pause, self.transferred = 0.0, 0
        self._client, self._cases, self._rng = client, cases, rng
        self._numbers = itertools.count()
        self._running: set[asyncio.Task[None]] = set()

    async def send(self, count: int) -> None:
        """Returns when the last has been started."""
        for _ in range(count):
            while len(self._running) >= CONCURRENCY:
                await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            case, keep = self._rng.choice(self._cases), None
            if next(self._numbers) % CANCEL_EVERY == 0:
                case = self._rng.choice([long for long in self._cases if len(long.expected) > 16])
                keep = self._rng.choice([0, self._rng.randrange(len(case.expected) // 2)])
            task = asyncio.create_task(self._run(case, keep, self._rng.uniform(0, 0.2)))
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    async def finish(self) -> None:
        await asyncio.gather(*self._running)

    async def _run(self, case: Case, keep: int | None, delay: float) -> None:
        """It is cancelled after `keep` tokens; with 0, at its first or after `delay`."""
        tokens, outcome, heard = list[int](), "completed", time.monotonic()
        stream = self._client.stream(case.prompt, timeout=PATIENCE_SECONDS, **case.options)
        try:
            async with asyncio.timeout(delay if keep == 0 else None), contextlib.aclosing(stream):
                async for response in stream:
                    self.longest_pause = max(self.longest_pause, time.monotonic() - heard)
                    tokens, heard = [*tokens, *response.token_ids], time.monotonic()
                    self.transferred += bool(response.finish.usage.transferred_tokens)
                    if keep is not None and len(tokens) >= keep:
                        outcome = "cancelled"
                        break
        except TimeoutError:
            outcome = "cancelled"
        except RequestError as error:
            outcome = "hung" if error.code == grpc.StatusCode.DEADLINE_EXCEEDED else "lost"
            print(f"{outcome}: {error}", file=sys.stderr)
        if tokens != case.expected[: None if outcome == "completed" else len(tokens)]:
            outcome = "wrong"
            print(f"wrong: {tokens} for {case}", file=sys.stderr)
        self.outcomes[outcome] += 1


class Faults:
    """Up to two workers are down at once, which may be all of one role."""

    def __init__(self, service: Service, rng: random.Random) -> None:
        self.noticed: dict[str, list[float]] = {"kill": [], "freeze": []}
        self.controller_kills, self.longest_recovery = 0, 0.0
        self._service, self._rng = service, rng
        self._struck: set[int] = set()
        self._timers: list[asyncio.Task[None]] = []

    async def wait_for_a_victim(self) -> None:
        await self._service.until(lambda status: len(self._healthy(status)) >= 3)

    async def strike(self, number: int) -> None:
        victim = self._rng.choice(self._healthy(await self._service.status()))
        kind = "freeze" if number % 3 == 1 else "kill"
        pids = victim["pid"], *victim["follower_pids"]
        self._signal(
            pids[~number % len(pids)], signal.SIGSTOP if kind == "freeze" else signal.SIGKILL
        )
        self._struck.add(victim["pid"])
        self._timers.append(asyncio.create_task(self._time(victim["pid"], kind)))

    async def kill_the_controller(self) -> None:
        pid = (await self._service.status())["controller"]["pid"]
        self._signal(pid, signal.SIGKILL)
        self.controller_kills += 1
        await self._service.until(lambda status: status["controller"]["pid"] != pid)

    async def finish(self) -> None:
        await asyncio.gather(*self._timers)

    async def settle(self) -> None:
        """After a partition, waits until every worker answers. The controller may have given one
        up that has yet to end."""
        healed = time.monotonic()
        await self._service.until(
            lambda s: all(
                w["state"] == "ready" and w["requests_open"] is not None for w in s["workers"]
            )
        )
        self.longest_recovery = max(self.longest_recovery, time.monotonic() - healed)

    def _healthy(self, status: Status) -> list[Status]:
        workers = status["workers"]
        return [w for w in workers if w["pid"] and w["pid"] not in self._struck]

    def _signal(self, pid: int, number: signal.Signals) -> None:
        process = self._service.own(pid)
        assert process, f"process {pid} ended by itself"
        process.send_signal(number)

    async def _time(self, pid: int, kind: str) -> None:
        """Until the controller has taken the worker out of the fleet, as /status shows."""
        began = time.monotonic()
        gone = await self._service.when_first(lambda s: all(w["pid"] != pid for w in s["workers"]))
        self.noticed[kind].append(gone - began)


async def partition(switch: Switch, cut: Partition, traffic: Traffic, requests: int) -> None:
    """A third of the requests start before it, a third during it, and the rest as it heals."""
    third = requests // 3
    await traffic.send(third)
    switch.cuts = frozenset(map(frozenset, cut.links))

    async def trickle() -> None:
        for _ in range(third):
            await asyncio.sleep(cut.seconds / third)
            await traffic.send(1)

    during = asyncio.create_task(trickle())
    await asyncio.sleep(cut.seconds)
    switch.cuts = frozenset()
    await during
    await traffic.send(requests - 2 * third)


async def stray_workers(service: Service) -> int:
    """Workers' processes that the fleet does not list, such as one that was cut off."""
    listed = {
        p for w in (await service.status())["workers"] for p in (w["pid"], *w["follower_pids"])
    }
    found = 0
    for process in service.root.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            is_worker = "".join(process.cmdline()).startswith(
                ("ray::WorkerActor", "ray::RankActor")
            )
            found += is_worker and process.pid not in listed
    return found


def held(status: Status) -> int:
    return sum(w["pages_in_use"] + w["slots_in_use"] for w in status["workers"])


async def seconds_to_free(service: Service, client: AsyncClient) -> float:
    """From cancelling a long prompt that has been admitted, until no worker holds anything."""
    call = asyncio.create_task(client.generate([1] * 500, ignore_eos=True))
    await service.until(held)
    call.cancel()
    began = time.monotonic()
    await service.until(lambda status: not held(status))
    return time.monotonic() - began


async def held_at_rest(service: Service) -> int:
    await service.until(lambda s: s["settled"] and all(w["state"] == "ready" for w in s["workers"]))
    await asyncio.sleep(1)
    return held(await service.status())


async def run(service: Service, args: argparse.Namespace, switch: Switch | None) -> dict[str, Any]:
    rng, calm = random.Random(args.seed), max(args.requests // 5, 4 * CONCURRENCY)
    async with AsyncClient(service.grpc_address) as client:
        cases = await make_cases(client, rng, max(args.requests // 10, 20))
        quiet, stormy, faults = (
            Traffic(client, cases, rng),
            Traffic(client, cases, rng),
            Faults(service, random.Random(args.seed)),
        )

        async def memory_after_calm_traffic() -> dict[str, float]:
            await quiet.send(calm)
            await quiet.finish()
            return await service.memory_mib()

        memory = {"before": await memory_after_calm_traffic()}
        began = time.monotonic()
        rounds = args.faults + args.partitions
        shares = (
            args.requests * (n + 1) // rounds - args.requests * n // rounds for n in range(rounds)
        )
        cuts = itertools.cycle(PARTITIONS)
        for number in range(args.faults):
            share = next(shares)
            hits_controller = number % WORKER_FAULTS_A_CONTROLLER_KILL == 2
            if hits_controller:  # or the time to notice a fault would include its restart
                await faults.finish()
            await faults.wait_for_a_victim()
            await stormy.send(share // 2)
            if hits_controller:
                await faults.kill_the_controller()
            await stormy.send(share // 4)
            await faults.strike(number)
            await stormy.send(share - share // 2 - share // 4)
            if (
                number + 1
            ) * args.partitions // args.faults > number * args.partitions // args.faults:
                assert switch
                await faults.finish()  # the victim is still down
                await partition(switch, next(cuts), stormy, next(shares))
                await faults.settle()
        await asyncio.gather(stormy.finish(), faults.finish())
        seconds, left = time.monotonic() - began, await held_at_rest(service)
        # A restart would hide a worker's leak, so the last two readings have no fault between them.
        memory["after"] = await memory_after_calm_traffic()
        memory["later"] = await memory_after_calm_traffic()
        left += await held_at_rest(service)
        freed = [await seconds_to_free(service, client) for _ in range(0 if left else 20)]
    counters = ("migrations", "worker_restarts", "preemptions")
    moved = "disagg_kv_transfer_bytes_total"  # by the workers that now live
    return {
        "seconds": round(seconds),
        "requests": dict(stormy.outcomes),
        "calm_requests": dict(quiet.outcomes),
        "faults": {kind: len(times) for kind, times in faults.noticed.items()},
        "controller_kills": faults.controller_kills,
        "partitions": args.partitions,
        "frames": dict(switch.frames) if switch else {},
        "requests_transferred": stormy.transferred,
        "moved_bytes": {t: n for t in get_args(Transport) if (n := await service.metric(moved, t))},
        "noticed_s": {
            kind: {"median": round(median(times), 2), "most": round(max(times), 2)}
            for kind, times in faults.noticed.items()
            if times
        },
        "longest_pause_s": round(stormy.longest_pause, 1),
        "longest_recovery_s": round(faults.longest_recovery, 1),
        "pages_and_slots_held": left,
        "stray_workers": await stray_workers(service),
        "slowest_cancel_s": round(max(freed, default=0), 2),
        **{name: await service.metric(f"disagg_{name}_total") for name in counters},
        "memory_mib": {when: {k: round(v) for k, v in m.items()} for when, m in memory.items()},
    }


def complaints(report: dict[str, Any], args: argparse.Namespace) -> list[str]:
    outcomes = Counter(report["requests"]) + Counter(report["calm_requests"])
    found = [f"{outcomes[bad]} {bad}" for bad in ("wrong", "lost", "hung") if outcomes[bad]]
    if sum(report["requests"].values()) != args.requests:
        found.append("some requests have no outcome")
    if report["pages_and_slots_held"]:
        found.append("pages or slots are still held")
    if report["stray_workers"]:
        found.append("a worker's process is left over")
    # A partition costs at most the two workers of one host.
    if not 0 <= report["worker_restarts"] - sum(report["faults"].values()) <= 2 * args.partitions:
        found.append("restarts and faults differ in number")
    if args.kv_transport != "auto" and list(report["moved_bytes"]) != [args.kv_transport]:
        found.append(f"the KV cache did not move by {args.kv_transport} alone")
    before, later = report["memory_mib"]["before"], report["memory_mib"]["later"]
    return found + [f"{k} grew" for k in before if later[k] > (1 + MEMORY_GROWTH) * before[k]]


async def measure(args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        write_toy_model(Path(folder))
        flags = [*FLEET.split(), f"--tensor-parallel={args.tensor_parallel}"]
        flags.append(f"--kv-transport={args.kv_transport}")
        switch = None
        if args.hosts:
            network = hosts.three_hosts(Path(folder), args.delay_ms / 1000, args.loss, args.seed)
            switch, flags = stack.enter_context(network), flags + FLEET_ON_HOSTS
        async with serving(folder, flags, args.log or Path(folder, "log")) as service:
            if args.hosts:
                service.root = psutil.Process()  # which started Ray's nodes
            return await run(service, args, switch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=36, help="of workers; a third are freezes")
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks take turns to fail")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="keep the service's log here")
    parser.add_argument("--kv-transport", choices=["auto", "grpc", "nixl"], default="auto")
    network = parser.add_argument_group("three hosts")
    network.add_argument("--hosts", action="store_true")
    network.add_argument("--partitions", type=int, default=len(PARTITIONS))
    network.add_argument("--delay-ms", type=float, default=2, help="of a frame, on average")
    network.add_argument("--loss", type=float, default=0.01, help="the share of frames lost")
    args = parser.parse_args()
    args.partitions *= args.hosts
    if not 0 <= args.partitions <= args.faults:
        parser.error("give no more partitions than faults")
    if not 0 < (args.faults + args.partitions) * CONCURRENCY <= args.requests:
        parser.error(
            f"give at least one fault, and {CONCURRENCY} requests for each and each partition"
        )
    if args.hosts:
        if args.tensor_parallel > 1:
            parser.error("--hosts has room for one rank a worker")
        hosts.isolate()
    report = asyncio.run(measure(args))
    print(json.dumps(report, indent=1))
    if found := complaints(report, args):
        sys.exit("FAILED: " + "; ".join(found))
    print("passed")


if __name__ == "__main__":
    main()
