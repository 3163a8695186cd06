import subprocess
import sys

import pytest

from tests.support.service import user_environment


@pytest.mark.slow
def test_the_serving_benchmark_runs_as_documented(checkpoint, pytestconfig):
    sizes = ["--prompt", "70", "--context", "8", "--new", "8", "--concurrency", "2"]
    flags = ["--accuracy", "--peer", "--kernel", "conv=reference"]
    command = ["benchmarks/serving.py", checkpoint("kimi_linear"), *sizes, *flags]
    done = subprocess.run(
        [sys.executable, *command],
        cwd=pytestconfig.rootpath,
        env=user_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "reference (asked for): conv" in done.stderr
    for expected in ("first_token_ms", "long prompt: ok", "concurrent ones: ok", "in bfloat16"):
        assert expected in done.stdout
