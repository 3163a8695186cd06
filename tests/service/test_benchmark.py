import json
import re
import subprocess
import sys

import pytest

from tests.support.service import user_environment


def benchmark(pytestconfig, *command):
    done = subprocess.run(
        [sys.executable, *command],
        cwd=pytestconfig.rootpath,
        env=user_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_the_serving_benchmark_runs_as_documented(checkpoint, pytestconfig):
    sizes = ["--prompt", "70", "--context", "8", "--new", "8", "--concurrency", "2"]
    flags = ["--accuracy", "--peer", "--kernel", "conv=reference"]
    done = benchmark(
        pytestconfig, "benchmarks/serving.py", checkpoint("kimi_linear"), *sizes, *flags
    )
    assert "reference (asked for): conv" in done.stderr
    for expected in ("first_token_ms", "long prompt: ok", "concurrent ones: ok", "in bfloat16"):
        assert expected in done.stdout


@pytest.mark.slow
def test_the_fleet_benchmark_runs_as_documented(checkpoint, pytestconfig):
    workloads = "kv_transfer", "interference", "agent", "throughput", "growth"
    model = checkpoint("kimi_linear")
    flags = "--shrink", "512", "--", "--page-size", "16"
    done = benchmark(pytestconfig, "benchmarks/fleet.py", model, *workloads, *flags)
    for expected in (*workloads, "moved over shm", "failed KV transfers: 0"):
        assert expected in done.stdout


@pytest.mark.slow
def test_the_transfer_benchmark_runs_as_documented(pytestconfig):
    done = benchmark(pytestconfig, "benchmarks/transfer.py", "--tokens", "128", "--device", "cpu")
    assert "grpc, 128 tokens" in done.stdout and "shm, 128 tokens" in done.stdout


@pytest.mark.slow
def test_the_parsing_benchmark_runs_as_documented(pytestconfig):
    done = benchmark(pytestconfig, "benchmarks/parsing.py", "--tokens", "1", "2", "--formats=GLM")
    assert "U+FFFD" in done.stdout


@pytest.mark.slow
def test_the_constrained_benchmark_needs_no_tokenizer(checkpoint, pytestconfig):
    sizes = "--batch=3", "--constrained=2", "--context=8", "--steps=20", "--repeats=1"
    model = checkpoint("llama", vocab_size=600)
    done = benchmark(pytestconfig, "benchmarks/structured_output.py", model, *sizes)
    assert done.stdout.count("2 of 3: a step of") == 3


@pytest.mark.slow
def test_the_digest_benchmark_runs_as_documented(checkpoint, pytestconfig):
    done = benchmark(pytestconfig, "benchmarks/digest.py", checkpoint("llama"), "--repeats=1")
    assert "with the digest: " in done.stdout and "without the digest: " in done.stdout


@pytest.mark.slow
def test_the_host_tier_spares_a_steady_load_its_history(checkpoint, pytestconfig, tmp_path):
    turns = [{"t": n, "type": "s", "in": 64 * n, "out": 64} for n in (80, 90, 100, 110)]
    requests = [turn | {"hash_ids": list(range(turn["t"]))} for turn in turns]
    (tmp_path / "agent.json").write_text(json.dumps(dict(block_size=64, requests=requests)))
    load = "steady", "--colocated", "--copies=12", "--clients=16"
    done = benchmark(
        pytestconfig, "benchmarks/prefix_fleet.py", checkpoint("llama"), tmp_path, *load
    )
    tiered, plain = map(float, re.findall(r"([\d.]+) times an unlimited", done.stdout))
    assert tiered == 1 and plain > 2
