"""Kills and freezes the processes of a 2 + 2 fleet under load, and checks every token.

python benchmarks/chaos.py [--requests 2000] [--faults 36] [--tensor-parallel 1] [--seed 0]

Exits 1 on a wrong, lost or hung request, a page or slot that is not back, or memory that grew.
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
from typing import Any, NamedTuple

import grpc

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks.service import PATIENCE_SECONDS, Service, Status, serving
from disagg.client import AsyncClient, Options, RequestError
from disagg.models.toy import write_toy_model

CONCURRENCY = 16
CANCEL_EVERY = 10
# Small enough that requests queue, prompts take several chunks, and the cache preempts.
FLEET = "--prefill=2 --decode=2 --device=cpu --dtype=float32 --page-size=16 --chunk-size=64"
FLEET += " --cache-tokens=640 --max-seqs=8"
# Memory is flat if no kind of process grows by more than this.
MEMORY_GROWTH = 0.1
WORKER_FAULTS_A_CONTROLLER_KILL = 9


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
        self.longest_pause = 0.0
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
        self.controller_kills = 0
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


async def run(service: Service, args: argparse.Namespace) -> dict[str, Any]:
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
        for number in range(args.faults):
            share = (
                args.requests * (number + 1) // args.faults - args.requests * number // args.faults
            )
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
        await asyncio.gather(stormy.finish(), faults.finish())
        seconds, left = time.monotonic() - began, await held_at_rest(service)
        # A restart would hide a worker's leak, so the last two readings have no fault between them.
        memory["after"] = await memory_after_calm_traffic()
        memory["later"] = await memory_after_calm_traffic()
        left += await held_at_rest(service)
        freed = [await seconds_to_free(service, client) for _ in range(0 if left else 20)]
    counters = ("migrations", "worker_restarts", "preemptions")
    return {
        "seconds": round(seconds),
        "requests": dict(stormy.outcomes),
        "calm_requests": dict(quiet.outcomes),
        "faults": {kind: len(times) for kind, times in faults.noticed.items()},
        "controller_kills": faults.controller_kills,
        "noticed_s": {
            kind: {"median": round(median(times), 2), "most": round(max(times), 2)}
            for kind, times in faults.noticed.items()
            if times
        },
        "longest_pause_s": round(stormy.longest_pause, 1),
        "pages_and_slots_held": left,
        "slowest_cancel_s": round(max(freed, default=0), 2),
        **{name: await service.metric(f"disagg_{name}_total") for name in counters},
        "memory_mib": {when: {k: round(v) for k, v in m.items()} for when, m in memory.items()},
    }


def complaints(report: dict[str, Any], requests: int) -> list[str]:
    outcomes = Counter(report["requests"]) + Counter(report["calm_requests"])
    found = [f"{outcomes[bad]} {bad}" for bad in ("wrong", "lost", "hung") if outcomes[bad]]
    if sum(report["requests"].values()) != requests:
        found.append("some requests have no outcome")
    if report["pages_and_slots_held"]:
        found.append("pages or slots are still held")
    if report["worker_restarts"] != sum(report["faults"].values()):
        found.append("restarts and faults differ in number")
    before, later = report["memory_mib"]["before"], report["memory_mib"]["later"]
    return found + [f"{k} grew" for k in before if later[k] > (1 + MEMORY_GROWTH) * before[k]]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=36, help="of workers; a third are freezes")
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks take turns to fail")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="keep the service's log here")
    args = parser.parse_args()
    if not 0 < args.faults * CONCURRENCY <= args.requests:
        parser.error(f"give at least one fault, and {CONCURRENCY} requests for each")
    with tempfile.TemporaryDirectory() as folder:
        write_toy_model(Path(folder))
        flags = [*FLEET.split(), f"--tensor-parallel={args.tensor_parallel}"]
        async with serving(folder, flags, args.log or Path(folder, "log")) as service:
            report = await run(service, args)
    print(json.dumps(report, indent=1))
    if found := complaints(report, args.requests):
        sys.exit("FAILED: " + "; ".join(found))
    print("passed")


if __name__ == "__main__":
    asyncio.run(main())
