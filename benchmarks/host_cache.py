"""How many long requests decode at once in the same GPU memory, with latents there or on the host.

python benchmarks/host_cache.py MODEL [--gpu-share 0.34] [--context 32768] [--host-cache-gib 40]
"""

import argparse
import gc
import sys
from pathlib import Path

import torch

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from benchmarks.load import Load
from disagg.common import hub
from disagg.common.settings import EngineConfig
from disagg.engine.startup.builder import start_engine

CHUNK, TIMED_STEPS, OUTPUT_ROOM = 8192, 64, 512


def measure(args: argparse.Namespace, host_cache_gib: int | None, batches: list[int]) -> int:
    """Times these batches, and then the largest that fits, which it returns."""
    config = EngineConfig(
        args.model, chunk_size=CHUNK, max_model_len=args.context + OUTPUT_ROOM,
        kv_cache_dtype=args.kv_cache_dtype, no_prefix_cache=True, host_cache_gib=host_cache_gib,
    )  # fmt: skip
    engine, _ = start_engine(config, hub.locate(args.model), args.gpu_share)
    cache, load = engine.runner.cache, Load(engine, TIMED_STEPS)
    most = min(cache.slots, cache.pages // cache.layout.pages_for(engine.max_model_len))
    held = cache.memory.nbytes + (cache.device_buffer.nbytes if cache.device_buffer else 0)
    on_host = cache.pages * cache.layout.host_page_bytes
    print(f"{most} requests fit {held / 2**30:.2f} GiB, and {on_host / 2**30:.1f} GiB on the host")
    requests = load.decoding(most, args.context)
    for batch in (most, *batches):
        for request in requests[batch:]:
            engine.scheduler.remove(request)
        before = engine.runner.rows_selected.clone()
        step_ms = load.time_steps(requests[:batch])
        found, fetched = (engine.runner.rows_selected - before).tolist()
        hits = f", hit rate {found / (found + fetched):.2f}" if cache.device_buffer else ""
        print(f"  {batch} at once: {step_ms:.2f} ms a step{hits}", flush=True)
    assert not engine.scheduler.preemptions
    return most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--gpu-share", type=float, default=0.34, help="of its memory")
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--host-cache-gib", type=int, default=40)
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    plain = measure(args, None, [1])
    gc.collect()
    torch.cuda.empty_cache()
    print(f"{measure(args, args.host_cache_gib, [plain, 1]) / plain:.2f} times as many")


if __name__ == "__main__":
    main()
