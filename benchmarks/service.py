"""`disagg serve` in a process of its own, seen from outside."""

import asyncio
import contextlib
import re
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import aiohttp
import psutil

Status = dict[str, Any]

PATIENCE_SECONDS = 300


class Service:
    def __init__(self, pid: int, grpc_address: str, http: aiohttp.ClientSession) -> None:
        self.process, self.grpc_address, self._http = psutil.Process(pid), grpc_address, http
        self.root = self.process  # the workers and Ray descend from it

    async def status(self) -> Status:
        async with self._http.get("/status") as response:
            return await response.json()

    async def metric(self, name: str, label_value: str = "") -> float:
        """Summed over its series, or those that have this value for some label."""
        series = rf'^{name}\b(?=\S*"{label_value}")' if label_value else rf"^{name}\b"
        async with self._http.get("/metrics") as response:
            return sum(map(float, re.findall(rf"{series}\S* (\S+)$", await response.text(), re.M)))

    async def until(self, condition: Callable[[Status], Any]) -> Status:
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not condition(status := await self.status()):
                await asyncio.sleep(0.05)
        return status

    async def when_first(self, condition: Callable[[Status], Any]) -> float:
        """When the first /status that met the condition was asked for. An answer waits for a
        frozen worker, but lists the fleet as it was when asked, so the questions overlap."""
        times: list[float] = []

        async def ask() -> None:
            asked = time.monotonic()
            if condition(await self.status()):
                times.append(asked)

        async with asyncio.timeout(PATIENCE_SECONDS), asyncio.TaskGroup() as questions:
            while not times:
                questions.create_task(ask())
                await asyncio.sleep(0.1)
        return min(times)

    def own(self, pid: int) -> psutil.Process | None:
        """Only a process that this service started is ever signalled."""
        return next((p for p in self.root.children(recursive=True) if p.pid == pid), None)

    async def memory_mib(self) -> dict[str, float]:
        """Resident memory of each kind of process, with every worker up."""
        status = await self.until(lambda status: status["settled"])
        kinds = {
            pid: "workers" for w in status["workers"] for pid in (w["pid"], *w["follower_pids"])
        }
        kinds |= {status["controller"]["pid"]: "controller", self.process.pid: "gateway"}
        memory = dict.fromkeys(("gateway", "controller", "workers", "ray"), 0.0)
        for process in {self.process, *self.root.children(recursive=True)}:
            with contextlib.suppress(psutil.NoSuchProcess):
                # Ray keeps a varying number of spare processes for new actors.
                if process.pid in kinds or not process.name().startswith("ray::IDLE"):
                    memory[kinds.get(process.pid, "ray")] += process.memory_info().rss / 2**20
        return memory


@contextlib.asynccontextmanager
async def serving(model: str, flags: list[str], log: Path) -> AsyncIterator[Service]:
    command = [sys.executable, "-m", "disagg", "serve", model, "--grpc-port=0", "--http-port=0"]
    with log.open("w") as output:
        process = subprocess.Popen([*command, *flags], stdout=output, stderr=output)
    try:
        while not (ready := re.search(r"ready: gRPC on (\S+), HTTP on (\S+)", log.read_text())):
            if process.poll() is not None:
                sys.exit(log.read_text())
            await asyncio.sleep(0.1)
        async with aiohttp.ClientSession(ready[2]) as http:
            yield Service(process.pid, ready[1], http)
    finally:
        process.terminate()
        process.wait()
