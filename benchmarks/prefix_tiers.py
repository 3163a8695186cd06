"""Times a follow-up to a long conversation from each tier of the prefix cache, and what offloading
costs a decode step. One colocated engine, with no gateway.

python benchmarks/prefix_tiers.py MODEL FOLDER [--tokens 115000]

The disk tier goes in a temporary folder inside FOLDER, which should be on a local disk.
"""

import argparse
import os
import sys
import tempfile
import time
from array import array
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from benchmarks.load import Load
from disagg.cluster.process import tune_process
from disagg.common import hub
from disagg.common.settings import EngineConfig
from disagg.engine.engine import Engine
from disagg.engine.request import Request
from disagg.engine.startup.builder import start_engine
from disagg.kv_cache.moves import Kind


class Conversation:
    def __init__(self, engine: Engine, folder: Path, seed: int) -> None:
        assert engine.scheduler.prefixes
        self._engine, self._folder, self._tiers = engine, folder, engine.scheduler.prefixes.tiers
        self._rng, self._tokens = np.random.default_rng(seed), array("I")
        self.keys: list[bytes] = []

    def turn(self, new: int) -> tuple[float, int]:
        """Milliseconds to the first token of a turn that adds `new` tokens, and its cached ones."""
        engine = self._engine
        self._tokens.extend(self._rng.integers(engine.runner.model.vocab_size, size=new).tolist())
        request, began = Request(self._tokens[:], len(self._tokens), 1), time.perf_counter()
        engine.scheduler.add(request)
        while not request.output_length:
            list(engine.step())
        milliseconds, self.keys = 1e3 * (time.perf_counter() - began), request.page_hashes
        engine.settle()
        return milliseconds, request.cached

    def leave_in(self, tier: str) -> None:
        """Evicts the conversation from the tiers above this one."""
        if tier == "device":
            return
        for pool in (*self._tiers.device, *(self._tiers.host if tier == "disk" else ())):
            pool.reclaim(pool.capacity)
            self._engine.settle()
            pool.withdraw(pool.find_all(self.keys))
        if tier == "disk":
            for file in self._folder.glob("*/*"):
                _drop_from_page_cache(file)


def disk_gb_per_s(folder: Path, nbytes: int) -> float:
    """How fast the disk gives one file of this size, as the median of 3."""
    (file := folder / "rate").write_bytes(np.random.default_rng(0).bytes(nbytes))
    block, seconds = bytearray(8 << 20), []
    for _ in range(3):
        _drop_from_page_cache(file)
        began = time.perf_counter()
        with file.open("rb") as opened:
            while opened.readinto(block):
                pass
        seconds.append(time.perf_counter() - began)
    return nbytes / median(seconds) / 1e9


def _drop_from_page_cache(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def step_ms(
    engine: Engine, keys: list[bytes], steps: int, tokens_per_s: float
) -> tuple[float, float]:
    """A decode step's milliseconds, and the GB/s offloaded meanwhile: the pages of `keys` again and
    again, a chunk and a snapshot at a time."""
    assert engine.scheduler.prefixes
    tiers, size = engine.scheduler.prefixes.tiers, engine.runner.cache.layout.page_size
    each = max(engine.chunk_size // size, 1)
    chunks = cycle(keys[n : n + each] for n in range(0, len(keys), each))
    states = [key for key in keys if tiers.device[Kind.STATE].find(key) is not None][-1:]
    labels = {"tier": "host", "direction": "store"}
    series, read = "disagg_prefix_copied_bytes_total", engine.metrics.registry.get_sample_value
    before, sent, began = read(series, labels) or 0, 0, time.perf_counter()
    for _ in range(steps):
        if sent < tokens_per_s * (time.perf_counter() - began):
            for kind, chosen in zip(Kind, (chunk := next(chunks), states), strict=True):
                tiers.host[kind].withdraw(tiers.host[kind].find_all(chosen))
                tiers.device[kind].on_leaving(tiers.device[kind].find_all(chosen))
            sent += len(chunk) * size
        list(engine.step())
    seconds = time.perf_counter() - began
    return 1e3 * seconds / steps, ((read(series, labels) or 0) - before) / seconds / 1e9


def measure(args: argparse.Namespace, folder: Path) -> None:
    longest = args.tokens + 3 * (args.repeats + 1) * args.new + 1
    replies = args.batch * (args.context + 2 * (args.repeats + 1) * args.steps + 128)
    config = EngineConfig(
        args.model, max_seqs=args.batch, prefix_cache_dir=str(folder), state_checkpoints=256,
        cache_tokens=2 * (longest + replies), kv_cache_dtype=args.kv_cache_dtype,
        max_model_len=max(longest, replies // args.batch),
    )  # fmt: skip
    began = time.perf_counter()
    engine, _ = start_engine(config, hub.locate(args.model))
    tune_process()
    layout = engine.runner.cache.layout
    nbytes = layout.pages_for(args.tokens) * layout.page_bytes + layout.slot_bytes
    print(f"started in {time.perf_counter() - began:.1f} s; {nbytes / 1e6:.1f} MB a conversation")

    colds = []
    for seed in (1, 2):  # the first may compile kernels for long contexts
        conversation = Conversation(engine, folder, seed)
        colds.append(conversation.turn(args.tokens)[0])
    print(f"cold: {(cold := colds[-1]):.1f} ms (at first {colds[0]:.1f})", flush=True)
    conversation.turn(args.new)
    for tier in ("device", "host", "disk"):
        runs = []
        for _ in range(args.repeats):
            conversation.leave_in(tier)
            runs.append(conversation.turn(args.new))
        times, cached = zip(*runs, strict=True)
        hits = engine.metrics.registry.get_sample_value(
            "disagg_prefix_hit_tokens_total", {"tier": tier}
        )
        print(
            f"from the {tier}: {median(times):.1f} ms, {median(times) / cold:.1%} of cold "
            f"({', '.join(f'{ms:.1f}' for ms in times)}); at least {min(cached)} tokens cached, "
            f"and {hits:.0f} from there in all",
            flush=True,
        )
    print(f"the disk reads one file at {disk_gb_per_s(folder, nbytes):.2f} GB/s", flush=True)

    # No worker can fill its cache faster than it prefills, so that is the rate of offloading.
    requests = Load(engine, args.steps).decoding(args.batch, args.context)
    rates = [0, 1e3 * args.tokens / cold] * (args.repeats + 1)
    steps = [step_ms(engine, conversation.keys, args.steps, rate) for rate in rates][2:]
    assert all(request in engine.scheduler.admitted for request in requests)
    plain, busy = (median(ms for ms, _ in steps[n::2]) for n in range(2))
    rate = median(rate for _, rate in steps[1::2])
    print(
        f"a decode step of {args.batch}: {plain:.3f} ms, and {busy:.3f} ms "
        f"({busy / plain - 1:+.1%}) while offloading {rate:.3f} GB/s"
    )
    engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=115_000, help="of the conversation")
    parser.add_argument("--new", type=int, default=727, help="tokens that a follow-up adds")
    parser.add_argument("--batch", type=int, default=64, help="of the decode steps")
    parser.add_argument("--context", type=int, default=1024, help="of each request in them")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        measure(args, Path(folder))


if __name__ == "__main__":
    main()
