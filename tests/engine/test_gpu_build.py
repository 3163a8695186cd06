"""What can be known of the GPU path without a GPU."""

import json
import os
import subprocess
import sys

import pytest

H100_SHARED_BYTES = 227 << 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm-slice", "kimi-slice"])
def test_warm_up_compiles_every_kernel_and_each_fits_an_h100(name, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_steps", name],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    variants = json.loads(done.stdout)
    assert {"prologue", "walk", "_attend_rows"} <= {v["kernel"] for v in variants}
    assert [v for v in variants if v["shared_bytes"] > H100_SHARED_BYTES] == []
    assert [v for v in variants if v["after_warm_up"]] == []
