"""The check of each kernel against its reference, at start-up and as a table."""

import logging
import math

import pytest
import torch
from typer.testing import CliRunner

from disagg.cli.main import app
from disagg.common import hub
from disagg.common.errors import ConfigError
from disagg.models.footprint import outline_model
from disagg_kernels import backends
from disagg_kernels.backends import Kernels, obstacle
from disagg_kernels.checks import check_binding, check_kernels, difference, probe
from disagg_kernels.norm import triton as triton_norm
from tests.oracle import kimi_k3, quantized_models
from tests.support.engines import make_engine
from tests.support.targets import pretending

CPU, BF16 = torch.device("cpu"), torch.bfloat16
OPERATIONS = set(backends.OPERATIONS)
GEMVS = {"gemv", "gemv_mlp", "gemv_experts"}  # which have only a Hopper form
ONE_KERNEL = dict(kernel={"rms_norm": "triton"})


@pytest.fixture
def wrong_norm(monkeypatch):
    right = triton_norm.rms_norm
    monkeypatch.setattr(triton_norm, "rms_norm", lambda *inputs: right(*inputs) * 1.001)


def test_a_worker_checks_its_kernels(checkpoint, device, caplog):
    with caplog.at_level(logging.INFO, "disagg"):
        make_engine(checkpoint("llama"), device=device.type, **ONE_KERNEL)
    assert "cases agree with their references" in caplog.text


def test_a_wrong_kernel_stops_the_worker_by_name(checkpoint, device, wrong_norm):
    with pytest.raises(ConfigError, match=r"rms_norm on backend triton differs .* by 0.001 .*=64"):
        make_engine(checkpoint("llama"), device=device.type, **ONE_KERNEL)


def test_a_kernel_that_raises_is_named_too(checkpoint, monkeypatch):
    def fail(*inputs):
        raise RuntimeError("out of resource:\nshared memory")

    monkeypatch.setattr(triton_norm, "rms_norm", fail)
    with pytest.raises(ConfigError, match=r"rms_norm .* raised RuntimeError: out of resource: sh"):
        make_engine(checkpoint("llama"), **ONE_KERNEL)


def test_what_counts_as_a_difference():
    x = torch.tensor([3.0, 4.0, torch.nan])
    assert difference(x, x) == 0
    assert difference(x + torch.tensor([0.5, 0, 0]), x) == pytest.approx(0.1)
    assert difference(x.nan_to_num(), x) == difference(x, x.nan_to_num()) == math.inf
    assert difference(torch.tensor([1000, 5]), torch.tensor([1001, 5])) == math.inf


def verify(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)])


def test_the_table_of_a_model(checkpoint, request):
    arguments = checkpoint("llama"), "--kernels", "--kernel", "rms_norm=triton", "--device", "cpu"
    result = verify(*arguments)
    rows = [line.split()[:3] for line in result.stdout.splitlines()]
    assert result.exit_code == 0 and ["ok", "rms_norm", "triton"] in rows
    assert ["-", "gqa_decode", "reference"] in rows and ["ok", "copy", "triton"] in rows
    request.getfixturevalue("wrong_norm")
    result = verify(*arguments)
    assert result.exit_code == 1 and "MISMATCH  rms_norm" in result.stdout


def test_the_table_needs_no_model(device):
    result = verify("--kernels", "--device", device.type)
    assert result.exit_code == 0, result.output
    listed = {line.split()[1] for line in result.stdout.splitlines() if line[:2] in ("ok", "- ")}
    assert listed - {"copy"} == OPERATIONS - (GEMVS if obstacle("hopper", device) else set())


def test_kernels_still_takes_a_backend(monkeypatch, tmp_path):
    seen = []
    monkeypatch.setattr("disagg.verify.compare.run_verification", lambda c: not seen.append(c))
    for arguments in (["model", "--kernels", "triton"], ["--kernels", "triton", "model"]):
        assert verify(*arguments).exit_code == 0
    assert [(config.model, config.kernels) for config in seen] == [("model", "triton")] * 2
    assert "--kernels must be one of" in str(verify("model", "--kernels", "tritn").exception)
    assert "config.json" in str(verify("--kernels", tmp_path).exception)
    assert "name a model" in str(verify().exception)


def tiny_bindings(checkpoint, device, dtype):
    """Between them, every operation and format."""
    kernels = Kernels(device, "triton")
    block = dict(quantization_config=quantized_models.CONFIGS["block"])
    for family, extra, settings in (
        ("glm5_next", {}, dict(kv_cache_dtype="fp8", quantization="fp8")),
        ("deepseek_v32", {}, dict(on_host=True)),
        ("qwen3", block, dict(kv_cache_dtype="fp8", drafts=True)),
    ):
        document = hub.read_config(str(checkpoint(family))) | extra
        outline_model(document, dtype, kernels=kernels, **settings)
    outline_model(dict(model_type="kimi_k3", text_config=kimi_k3.TEXT), dtype, kernels=kernels)
    return kernels.take_bindings()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_every_probe_passes_with_room_to_spare(checkpoint, device, dtype):
    findings = list(check_kernels(tiny_bindings(checkpoint, device, dtype), device, 16))
    assert {finding.operation for finding in findings} == {*OPERATIONS, "copy"} - GEMVS
    assert [str(f) for f in findings if not f.error <= 0.75 * f.limit] == []


@pytest.mark.slow
def test_the_small_tiles_and_fnuz_in_the_interpreter(checkpoint):
    with pretending("gfx942"):
        for binding in tiny_bindings(checkpoint, CPU, BF16):
            sizes = (3, 70) if "weights" in binding.traits else (3, 18)
            finding = check_binding(binding, CPU, 16, sizes)
            assert finding.passed, str(finding)


def test_every_probe_has_numbers_to_compare(checkpoint):
    for binding in tiny_bindings(checkpoint, CPU, BF16):
        for result in probe(binding, "reference", CPU, 16, 3):
            assert result.float().nan_to_num().any() or not result.numel(), binding.op.name
