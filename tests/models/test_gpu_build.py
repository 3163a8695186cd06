"""What can be known without a GPU of quantised, sharded and float16 models on one."""

import json
import os
import subprocess
import sys

import pytest

H100_SHARED_BYTES = 227 << 10
OURS = "linear_product", "expert_product", "_round", "_depth_read"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("glm-slice", dict(quantization="fp8")),
        ("kimi-slice", dict(block_fp8=True, dtype="float16", kv_cache_dtype="fp8")),
        ("k3-slice", dict(ranks=16)),
    ],
)
def test_warm_up_compiles_every_kernel_and_no_quantised_one_spills(name, settings, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_steps", name, json.dumps(settings)],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    variants = json.loads(done.stdout)
    assert "expert_product" in {v["kernel"] for v in variants}
    assert [v for v in variants if v["shared_bytes"] > H100_SHARED_BYTES] == []
    assert [v for v in variants if v["after_warm_up"]] == []
    assert [v for v in variants if v["kernel"] in OURS and v["stack_bytes"]] == []
