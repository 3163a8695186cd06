"""`disagg verify` passes what is right, under finite limits, and names a planted fault's layer."""

import math
from types import SimpleNamespace

import pytest
import torch

from disagg.common.settings import ServeConfig
from disagg.models.layers import mla
from disagg.models.layers.norm import RmsNorm
from disagg.models.scope import Scope
from disagg.verify.compare import largest_gap
from disagg.verify.fleet import GPU_CHUNK, fleet_settings
from disagg.verify.runs import NEW_TOKENS, TOLERANCE
from disagg_kernels.quantized.matrix import Quantized
from tests.oracle import make_slice, quantized_models, released
from tests.support.engines import make_engine
from tests.support.verifying import CHUNKS, runs_of, verify

IN_8_BITS = dict(dtype="bfloat16", kv_cache_dtype="fp8")


@pytest.fixture(scope="module")
def in_fp8(checkpoint, tmp_path_factory):
    source = checkpoint("deepseek_v3", rms_norm_eps=0.3)
    return quantized_models.make(source, tmp_path_factory.mktemp("fp8"), "small-block")[0]


def assert_passes(checks):
    assert [str(check) for check in checks if not (check.passed and check.limit < math.inf)] == []


def assert_caught(folder, where):
    whole, layers = verify(folder, **IN_8_BITS)
    assert not layers.passed and layers.name.startswith(f"first to be off is {where}"), layers
    return whole


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("glm_moe_dsa", {}),
        ("glm5_next", IN_8_BITS),
        ("qwen3_5_moe", IN_8_BITS | dict(quantization="fp8")),
        ("bailing_hybrid", dict(dtype="bfloat16")),
    ],
)
def test_a_right_model_passes(checkpoint, device, family, settings):
    """It takes as many tokens as the command: among fewer, one router's tie decides the mean."""
    folder, settings = checkpoint(family), settings | dict(device=device.type)
    runs = runs_of(make_engine(folder, **CHUNKS | settings), (85, 19, 3, 1), NEW_TOKENS)
    assert_passes(verify(folder, runs, **settings))


def test_the_model_that_faults_are_planted_in_passes_without_them(in_fp8, device):
    assert_passes(verify(in_fp8, device=device.type, **IN_8_BITS))


def test_a_dropped_scale(in_fp8, monkeypatch):
    def matrix(self, module, *shape, read=Scope.matrix):
        found = read(self, module, *shape)
        if self.layer == 2 and module == "o_proj" and isinstance(found, Quantized):
            found.scales[1, 1] = 1
        return found

    monkeypatch.setattr(Scope, "matrix", matrix)
    assert not assert_caught(in_fp8, "layer 2, attention").passed


def test_swapped_experts(in_fp8, monkeypatch):
    def matrix(self, module, *shape, read=Scope.matrix):
        if self.layer == 3 and self.prefix.endswith(".experts."):
            expert, name = module.split(".")
            module = f"{dict(['35', '53']).get(expert, expert)}.{name}"
        return read(self, module, *shape)

    monkeypatch.setattr(Scope, "matrix", matrix)
    assert_caught(in_fp8, "layer 3, MLP")


@pytest.mark.parametrize(
    ("norm", "where"),
    [("kv_a_layernorm", "attention"), ("post_attention_layernorm", "norm before the MLP")],
)
def test_a_wrong_eps(in_fp8, monkeypatch, norm, where):
    def build(self, scope, width, eps, *others, build=RmsNorm.__init__, **named):
        is_wrong = scope.layer == 1 and scope.prefix.endswith(f"{norm}.")
        build(self, scope, width, 1e-6 if is_wrong else eps, *others, **named)

    monkeypatch.setattr(RmsNorm, "__init__", build)
    assert_caught(in_fp8, f"layer 1, {where}")


def with_a_stale_page(layer, x, step, attend=mla.Mla.__call__):
    """In layer 1, a decoding request's second page holds other tokens' latents."""
    if layer._layer == 1 and (decode := step.batch.decode):
        pool = step.cache.of(layer._latents, 1)
        for n in torch.where(decode.positions >= 32)[0]:
            pool[decode.page_table[n, 1]] = pool[decode.page_table[n, 0]].clone()
    return attend(layer, x, step)


def test_a_stale_page(in_fp8, monkeypatch):
    monkeypatch.setattr(mla.Mla, "__call__", with_a_stale_page)
    assert_caught(in_fp8, "layer 1, attention, decode")


def test_a_stale_page_that_only_the_workers_have(checkpoint, monkeypatch):
    """As after a bad KV transfer. The layers alone are right, and the other checks fail."""
    folder = checkpoint("deepseek_v3")
    right = runs_of(make_engine(folder, **CHUNKS))
    with monkeypatch.context() as patch:
        patch.setattr(mla.Mla, "__call__", with_a_stale_page)
        stale = runs_of(make_engine(folder, **CHUNKS))
    whole, layers = verify(folder, stale)
    assert largest_gap(stale, right) > TOLERANCE and not whole.passed and layers.passed


def test_one_token_that_is_not_a_number(in_fp8, monkeypatch):
    runs = runs_of(make_engine(in_fp8, **CHUNKS | IN_8_BITS))

    def spoiled(layer, x, step, attend=mla.Mla.__call__):
        out = attend(layer, x, step)
        out[step.batch.positions == 80] = math.nan
        return out

    monkeypatch.setattr(mla.Mla, "__call__", spoiled)
    assert "off is layer 0, attention" in verify(in_fp8, runs, **IN_8_BITS)[1].name


@pytest.mark.parametrize(("layers", "workers"), [(8, 1), (27, 0)])
def test_a_model_that_fits_the_gpu_only_once_gets_one_worker(monkeypatch, layers, workers):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    h100 = SimpleNamespace(total_memory=79 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: h100)
    fields = make_slice.FIELDS["kimi-slice"] | dict(num_hidden_layers=layers)
    document = make_slice.build_config("kimi-slice", fields) | released.FP8
    config = fleet_settings(ServeConfig("m"), document)
    assert (config.workers("prefill"), config.chunk_size) == (workers, GPU_CHUNK)
