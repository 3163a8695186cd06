"""How soon a sidecar is ready, and how much memory it holds.

python deploy/measure_sidecar.py [MODEL | --large-tokenizer]
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from disagg.client import Client
from disagg.launcher.admin_client import GatewayHttp
from disagg.models.toy import write_toy_model

DISAGG = [sys.executable, "-m", "disagg"]
PORTS = ["--grpc-port=0", "--http-port=0", "--no-request-log"]
LARGE_TOKENS, LARGE_MERGES = 155_000, 288_000


def write_large_tokenizer(folder: Path) -> None:
    """Nothing in the prompts merges, so their ids stay within a toy model's vocabulary."""
    letters = "ABCDEFGH"  # with more, too few words could be cut in two ways
    rng, words = random.Random(0), list(letters)
    ids = {byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    while len(ids) < LARGE_TOKENS:
        if (word := rng.choice(words) + rng.choice(letters)) not in ids:
            ids[word] = len(ids)
            words.append(word)
    cuts = ((word[:n], word[n:]) for word in words for n in range(1, len(word)))
    merges = rng.sample([(a, b) for a, b in cuts if a in ids and b in ids], LARGE_MERGES)
    tokenizer = Tokenizer(models.BPE(ids, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def start(*arguments: str) -> tuple[subprocess.Popen[str], str, str]:
    """The process, once it is ready, with its gRPC and HTTP addresses."""
    process = subprocess.Popen([*DISAGG, *arguments, *PORTS], stdout=subprocess.PIPE, text=True)
    assert process.stdout
    for line in process.stdout:
        if line.startswith("ready: "):
            words = line.replace(",", "").split()
            return process, words[3], words[6]
    raise SystemExit(f"disagg {arguments[0]} did not start")


def measure(controller: str, requests: int) -> tuple[float, float]:
    """Seconds from its start until it is ready, and its peak MiB by the end of some requests."""
    began = time.perf_counter()
    sidecar, address, _ = start("gateway", f"--controller={controller}")
    seconds = time.perf_counter() - began
    try:
        with Client(address) as client:
            for number in range(requests):
                client.generate(f"Request {number}: count to ten.", max_tokens=8)
        status = Path(f"/proc/{sidecar.pid}/status").read_text()
        return seconds, int(status.partition("VmHWM:")[2].split()[0]) / 1024
    finally:
        sidecar.terminate()
        sidecar.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--large-tokenizer", action="store_true", help="made up, on a toy model")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--requests", type=int, default=8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.large_tokenizer:
            write_toy_model(Path(folder))
            write_large_tokenizer(Path(folder))
        model = folder if args.large_tokenizer else args.model
        service, _, http = start("serve", model, "--prefill=0")
        try:
            controller = GatewayHttp(http, None).ask("status", None)["controller"]["address"]
            runs = [measure(controller, args.requests) for _ in range(args.runs)]
        finally:
            service.terminate()
            service.wait()
    seconds, mebibytes = zip(*runs, strict=True)
    print(f"ready after {statistics.median(seconds):.2f} s (median), {max(seconds):.2f} s at most")
    print(f"peak resident memory {max(mebibytes):.0f} MiB")


if __name__ == "__main__":
    main()
