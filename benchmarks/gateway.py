"""Measures what requests cost a gateway that has 1 GiB, in front of a scripted worker.

python benchmarks/gateway.py [limits] [growth] [burst] [--model MODEL] [--context 1048576]

limits: requests at and past every stated limit, ten at a time, beside a stream whose pauses count.
growth: a conversation of 2,000 messages, a million tokens and 200 tools, and one a tenth its size.
burst: 5,000 streams that open at once.

Only the model's tokenizer is used. Exits 1 if a figure misses its target.
"""

import argparse
import asyncio
import contextlib
import ctypes
import multiprocessing
import os
import re
import resource
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import aiohttp
import grpc

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import large_requests, scripted_fleet
from benchmarks.large_requests import CHAT, GRPC, TEXT, Case, Prose, encode
from disagg.common import hub
from disagg.tokenizer.tokenizer import read_tokenizer
from disagg.v1.controller_pb2 import Endpoint

CAP_BYTES, AT_ONCE, BURST = 1 << 30, 10, 5000
# The first is the gateway's memory request in the Helm chart.
MOST_MIB, MOST_REFUSAL_SECONDS, MOST_PAUSE_SECONDS, MOST_GROWTH = 512, 2.0, 0.25, 12
_GRPC_STATUSES = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.RESOURCE_EXHAUSTED: 429}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_PROCESSES = multiprocessing.get_context("spawn")


class Gateway(NamedTuple):
    pid: int
    grpc_address: str
    url: str

    def mib(self, kind: str = "VmHWM") -> float:
        """Resident memory: its peak, or VmRSS for what it is now."""
        return (
            int(Path(f"/proc/{self.pid}/status").read_text().split(f"{kind}:")[1].split()[0]) / 1024
        )

    def forget_peak(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")


@contextlib.contextmanager
def process(*call: Any) -> Iterator[None]:
    (started := _PROCESSES.Process(target=call[0], args=call[1:], daemon=True)).start()
    try:
        yield
    finally:
        started.kill()
        started.join()


@contextlib.contextmanager
def gateway(folder: Path, context: int) -> Iterator[Gateway]:
    """A `disagg gateway` with default settings, and the scripted fleet behind it."""
    vocabulary = hub.read_json(folder / "config.json").get("vocab_size", 1 << 20)
    endpoint = Endpoint(max_model_len=context, vocab_size=vocabulary, page_size=64)
    endpoint.prefix_pages = 100_000
    secret, (ours, theirs) = secrets.token_hex(16), _PROCESSES.Pipe()
    with (
        process(scripted_fleet.serve, folder, endpoint, secret, theirs),
        tempfile.NamedTemporaryFile("w", buffering=1) as file,
        tempfile.TemporaryFile("w+") as log,
    ):
        print(secret, file=file)
        command = ["prlimit", f"--data={CAP_BYTES}", sys.executable, "-m", "disagg", "gateway"]
        command += [f"--controller={ours.recv()}", f"--cluster-secret-file={file.name}"]
        command += ["--grpc-port=0", "--http-port=0", "--no-request-log"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as started:
            try:
                assert started.stdout
                ready = re.search(r"gRPC on (\S+), HTTP on (\S+)", started.stdout.readline())
                assert ready, "the gateway did not start"
                yield Gateway(started.pid, ready[1], ready[2])
            finally:
                started.kill()
                log.seek(0)
                sys.stderr.writelines(
                    line for line in log if '"level": "error"' in line or line[0] != "{"
                )


def watch_a_stream(url: str, longest_pause: Any) -> None:
    """The body of a process, so that the senders' own work is not taken for a pause."""
    request = urllib.request.Request(
        url + TEXT, encode(dict(prompt="Hi", stream=True, max_tokens=100_000))
    )
    last = None
    for _ in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request):
        now = time.monotonic()
        longest_pause.value, last = max(longest_pause.value, now - (last or now)), now
    longest_pause.value = float("inf")  # it was cut off


async def send(to: Gateway, case: Case, body: bytes) -> tuple[int | str, float]:
    """The status, or the name of a failure to get one; and the seconds until it came."""
    began = time.monotonic()
    if case.route == GRPC:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(to.grpc_address, options) as channel:
            method: Any = channel.unary_stream(GRPC)
            call = method(body)
            with contextlib.suppress(grpc.aio.AioRpcError):
                async for _ in call:
                    pass
            code = await call.code()
            status = 200 if code == grpc.StatusCode.OK else _GRPC_STATUSES.get(code, code.name)
            return status, time.monotonic() - began

    async def pieces() -> Any:
        for start in range(0, len(body), 1 << 18):
            yield body[start : start + (1 << 18)]

    headers = (case.headers or {}) | ({} if case.chunked else {"Content-Length": str(len(body))})
    try:
        async with aiohttp.request(
            "POST", to.url + case.route, data=pieces(), headers=headers
        ) as reply:
            end = b""
            async for piece in reply.content.iter_any():
                end = (end + piece)[-600:]
            failed = reply.status == 200 and b'{"error":{' in end
            return "an error event" if failed else reply.status, time.monotonic() - began
    except aiohttp.ClientError as error:
        return type(error).__name__, time.monotonic() - began


def together(to: Gateway, case: Case, count: int) -> list[tuple[int | str, float]]:
    async def run(body: bytes) -> list[tuple[int | str, float]]:
        return await asyncio.gather(*(send(to, case, body) for _ in range(count)))

    return asyncio.run(run(case.encoded()))


def reserve_memory() -> None:
    """gRPC's client copies each message. Into fresh pages, ten of 60 MB take it seconds, which
    would count as the gateway's."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)
    bytearray(1 << 30)


def limits(folder: Path, context: int, cases: list[Case]) -> bool:
    reserve_memory()
    pause, rows = _PROCESSES.Value("d", 0), []
    with gateway(folder, context) as to, process(watch_a_stream, to.url, pause):
        while not pause.value:
            time.sleep(0.1)
        print(f"idle: {to.mib('VmRSS'):.0f} MiB\n{'':50} peak MiB, slowest refusal s, pause ms")
        for case in cases:
            to.forget_peak()
            pause.value = 0
            answers = together(to, case, AT_ONCE)
            time.sleep(0.1)  # until a pause has ended
            statuses = Counter(status for status, _ in answers)
            refusal = max((seconds for status, seconds in answers if status != 200), default=0)
            is_right = case.status in statuses and statuses.keys() <= {case.status, 429}
            row = to.mib(), refusal, pause.value or float("inf")
            met = is_right and row[0] < MOST_MIB and row[1] <= MOST_REFUSAL_SECONDS
            met &= row[2] <= MOST_PAUSE_SECONDS
            rows.append((*row, met))
            figures = f"{row[0]:5.0f} {row[1]:6.2f} {1000 * row[2]:6.0f}"
            print(
                f"{case.name:50} {figures}  {dict(statuses)}", *["MISSED"] * (not met), flush=True
            )
        mib, refusals, pauses, mets = zip(*rows, strict=True)
        print(
            f"limits: {sum(mets)} of {len(mets)} cases met; at most {max(mib):.0f} MiB, a refusal "
            f"after {max(refusals):.2f} s and a pause of {1000 * max(pauses):.0f} ms; "
            f"{to.mib('VmRSS'):.0f} MiB at the end"
        )
    return all(mets)


def growth(folder: Path, context: int, prose: Prose, repeats: int = 5) -> bool:
    """Each size has a new gateway, whose growth is counted from after one short chat. The two take
    turns, as a shared host's speed drifts."""
    chats = [large_requests.conversation(prose, 200 * n, 100_000 * n, 20 * n) for n in (1, 10)]
    cases = [Case("", CHAT, 200, chat.copy) for chat in chats]
    short, figures = Case("", CHAT, 200, large_requests.conversation(prose, 4, 40, 1).copy), []
    with gateway(folder, 2 * context) as first, gateway(folder, 2 * context) as second:
        for to in (gateways := (first, second)):
            together(to, short, 1)
            to.forget_peak()
        before, pairs = [to.mib() for to in gateways], list(zip(gateways, cases, strict=True))
        turns = [[together(to, case, 1)[0] for to, case in pairs] for _ in range(repeats)]
        for n, to in enumerate(gateways):
            statuses, times = zip(*(turn[n] for turn in turns), strict=True)
            assert set(statuses) == {200}, statuses
            seconds, mib = median(times) - scripted_fleet.STEP_SECONDS, to.mib() - before[n]
            print(f"{len(chats[n]['messages'])} messages: {seconds:.3f} s and {mib:.1f} MiB")
            figures.append((seconds, mib))
    ratios = [large / small for small, large in zip(*figures, strict=True)]
    print(f"growth: {ratios[0]:.1f} times the time, and {ratios[1]:.1f} times the memory")
    return max(ratios) <= MOST_GROWTH


def burst(folder: Path, context: int) -> bool:
    chat = dict(messages=[{"role": "user", "content": "Hello"}], max_tokens=50, stream=True)
    with gateway(folder, context) as to:
        answers = together(to, Case("", CHAT, 200, chat.copy), BURST)
        statuses = Counter(status for status, _ in answers)
        print(
            f"burst: {dict(statuses)} within {max(s for _, s in answers):.1f} s; {to.mib():.0f} MiB"
        )
    return statuses.keys() <= {200, 429} and statuses[200] >= scripted_fleet.MAX_QUEUE


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["limits", "growth", "burst"])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--context", type=int, default=1 << 20, help="the worker's max_model_len")
    parser.add_argument("--cases", default="", help="a regular expression for the limits' names")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    folder = hub.locate(args.model, weights=False)
    if (tokenizer := read_tokenizer(folder)) is None:
        parser.error(f"{args.model} has no tokenizer")
    prose = Prose(tokenizer)
    cases = large_requests.cases(prose, args.context, min(tokenizer.control.ids, key=len))
    chosen = [case for case in cases if re.search(args.cases, case.name)]
    parts = dict(
        limits=lambda: limits(folder, args.context, chosen),
        growth=lambda: growth(folder, args.context, prose),
        burst=lambda: burst(folder, args.context),
    )
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    missed = [name for name in args.parts if not parts[name]()]
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
