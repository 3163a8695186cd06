"""What the compiler can tell of each GPU, without one."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.aiter import find_source

# A target takes minutes of a core, and CI gives these only what other tests leave.
pytestmark = [pytest.mark.slow, pytest.mark.build, pytest.mark.timeout(3600)]

# The most that a block may have, by the makers' manuals.
SHARED_KIB = dict(sm_80=163, sm_90=227, sm_100=227, sm_120=99, gfx90a=64, gfx942=64, gfx950=160)
MOST_THREADS, TENSOR_MEMORY_COLUMNS, REGISTERS = 1024, 512, 65536
TIGHTEST = "sm_120", "gfx942"  # they get every dtype, and so take longest and start first
NEVER_SPILL = "linear_product", "expert_product", "_round", "_depth_read"
# These have tiles of their own in fp32.
WIDE = "kda_prefill,gqa_prefill,dense_mla_prefill,sparse_mla,moe_experts,quantised_linear"


@pytest.fixture
def compiled(pytestconfig):
    def run(module, *arguments):
        done = subprocess.run(
            [sys.executable, "-m", f"tests.support.{module}", *arguments],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"TRITON_INTERPRET": "0"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(done.stdout)

    return run


def launched_kernels(root):
    """The name before each [grid]( in the source."""
    sources = "".join(file.read_text() for file in (root / "kernels").rglob("*.py"))
    jitted = re.findall(r"@triton\.jit.*?\ndef (\w+)", sources, re.DOTALL)
    return {name for name in jitted if re.search(rf"^ +{name}\[.*\]\(", sources, re.MULTILINE)}


def too_large(variants, target):
    return [
        v
        for v in variants
        if v["shared_bytes"] > SHARED_KIB[target] << 10
        or v["threads"] > MOST_THREADS
        or v["tensor_memory_columns"] > TENSOR_MEMORY_COLUMNS
    ]


@pytest.mark.parametrize("target", sorted(SHARED_KIB, key=TIGHTEST.__contains__, reverse=True))
def test_every_kernel_compiles_and_fits(target, compiled, pytestconfig):
    others = ["float16", f"float32:{WIDE}"] if target in TIGHTEST else []
    result = compiled("compile_survey", target, "bfloat16", *others)
    assert too_large(result["variants"], target) == []
    unused = {"_round"} if target in ("sm_80", "gfx90a") else set()  # they multiply no fp8
    unused |= set() if target == "sm_90" else {"_unpack", "_expand"}  # for the Hopper forms
    kernels = {v["kernel"] for v in result["variants"]}
    assert kernels == launched_kernels(pytestconfig.rootpath) - unused
    assert [m for m in result["modules"] if re.search("hopper|cudnn|cuda_program|nvrtc", m)] == []


def test_every_cuda_source_compiles_and_fits_an_h100(compiled, pytestconfig):
    programs = compiled("compile_cuda")
    package = pytestconfig.rootpath / "kernels/disagg_kernels"
    used = {"hopper.cuh", "hopper_common.cuh"}.union(*(p["sources"] for p in programs))
    assert used == {str(file.relative_to(package)) for file in package.rglob("*.cuh")}
    for program in programs:
        assert program["shared_bytes"] <= SHARED_KIB["sm_90"] << 10, program
        assert program["threads"] <= MOST_THREADS, program
        assert program["threads"] * program["registers"] <= REGISTERS, program


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_aiter_s_triton_kernels_compile_for_our_calls(target, compiled, pytestconfig):
    variants = compiled("aiter.compile", target, str(find_source(pytestconfig)))
    names = " ".join(v["kernel"] for v in variants)
    assert all(part in names for part in ("sparse_mla", "cache_mla", "mqa_logits", "flash_kda"))
    assert too_large(variants, target) == []


@pytest.mark.parametrize(
    ("name", "settings", "target"),
    [
        ("glm-slice", {}, "sm_90"),
        ("kimi-slice", {}, "sm_90"),
        ("glm-slice", dict(quantization="fp8"), "sm_90"),
        ("kimi-slice", dict(block_fp8=True, dtype="float16", kv_cache_dtype="fp8"), "sm_90"),
        ("k3-slice", dict(ranks=16), "sm_90"),
        ("glm-slice", dict(block_fp8=True, kv_cache_dtype="fp8"), "gfx942"),
        ("k3-slice", dict(ranks=16), "gfx950"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_a_model_s_kernels_fit_and_are_compiled_at_start_up(name, settings, target, compiled):
    variants = compiled("compile_steps", name, json.dumps(settings), target)
    assert {"prologue", "walk", "_attend_rows", "_pick"} <= {v["kernel"] for v in variants}
    assert ("expert_product" in {v["kernel"] for v in variants}) == bool(settings)
    assert too_large(variants, target) == []
    if target == "sm_90":  # for AMD, Triton compiles again for a pool past 2 GiB
        assert [v for v in variants if v["stage"] == "serving"] == []
        assert [v for v in variants if v["kernel"] in NEVER_SPILL and v["stack_bytes"]] == []
        # The self-check runs the very variants that serve, and a few cheap ones.
        own = {v["kernel"] for v in variants if v["stage"] == "self-check"}
        assert own <= {"_rms_norm", "_combine"}
