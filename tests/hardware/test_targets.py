"""What is chosen, refused and converted for GPUs that are not here."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from disagg.common.errors import ConfigError
from disagg.kv_transfer.fingerprint import differences, fingerprint
from disagg.models.loader import load_model
from disagg_kernels import aiter_install, kda, targets
from disagg_kernels.backends import BackendError, Kernels
from disagg_kernels.packing import E4M3, E4M3_FNUZ, packed, unpacked
from disagg_kernels.quantized.matrix import Quantized
from tests.oracle import quantized_models
from tests.oracle.tiny_models import prompt
from tests.support.engines import make_engine
from tests.support.ranks import score
from tests.support.targets import pretending

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def without_aiter(monkeypatch):
    monkeypatch.setattr(aiter_install, "location", lambda: None)


@pytest.mark.parametrize(("hip", "name"), [("7.2", "gfx942"), (None, "sm_94")])
def test_a_gpu_is_known_by_its_properties(monkeypatch, hip, name):
    found = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", major=9, minor=4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert targets.target_of.__wrapped__(CUDA).name == name


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("sm_120", "not hopper: it needs an H100 or H200"),
        ("gfx90a", "not aiter: it needs gfx942 or gfx950, not gfx90a"),  # its capability is 9.0 too
        ("gfx942", "not aiter: AITER is not installed"),
    ],
)
def test_auto_says_why_it_chose_triton(target, reason, without_aiter):
    with pretending(target):
        kernels = Kernels(CUDA)
        traits = dict(dtype=torch.bfloat16, head_dim=128, lower_bound=-5.0)
        kernels.bind(kda.kda_prefill, **traits)
        choice = kernels.choose(kda.kda_prefill, **traits)
    assert f"triton ({reason}): " in "".join(kernels.describe())
    assert choice == ("triton", reason)


@pytest.mark.parametrize("settings", [dict(kernels="aiter"), dict(kernel={"sparse_mla": "aiter"})])
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_aiter_where_it_is_not_is_one_line(checkpoint, target, settings, without_aiter):
    with pretending(target), pytest.raises(ConfigError, match=r"ROCm.*setup\.py develop") as error:
        make_engine(checkpoint("llama"), **settings)
    assert "\n" not in str(error.value)


def test_another_package_of_its_name_is_not_taken_for_it(tmp_path, monkeypatch):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    assert aiter_install.location() is None
    (tmp_path / "aiter/ops/triton").mkdir(parents=True)
    assert aiter_install.location() == tmp_path / "aiter"


def test_the_image_installs_the_version_that_was_read(pytestconfig):
    for file in ("deploy/Dockerfile", "docs/hardware.md"):
        assert aiter_install.COMMIT in (pytestconfig.rootpath / file).read_text()


@pytest.mark.parametrize("settings", [dict(kv_cache_dtype="fp8"), dict(quantization="fp8")])
def test_sm_80_refuses_fp8_unless_the_reference_is_asked_for(checkpoint, settings):
    def load(backend):
        load_model(checkpoint("llama"), CPU, torch.bfloat16, Kernels(CUDA, backend), **settings)

    with pretending("sm_80"):
        for backend in ("auto", "triton"):
            with pytest.raises(BackendError, match=r"fp8 needs compute capability 8\.9.* sm_80"):
                load(backend)
        load("reference")


def test_every_weight_keeps_its_value_in_fnuz():
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    matrix = Quantized(codes.view(E4M3), torch.rand(16, 1) + 0.1, (1, 16))
    converted = matrix.held_in(E4M3_FNUZ)
    assert converted.values.dtype == E4M3_FNUZ and not converted.four_bit
    before, after = (m.dequantized(torch.float32) for m in (matrix, converted))
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scales", ["arbitrary_fp32", "pow2_fp32"])
def test_a_record_means_the_same_in_fnuz_but_its_bytes_do_not(scales):
    records = torch.randn(5, 192) * torch.tensor([0, 1e-6, 1, 336, 1e4])[:, None]
    usual = packed(records, 128, scales)
    expected = unpacked(usual, 128, torch.float32)
    with pretending("gfx942"):
        assert torch.equal(unpacked(packed(records, 128, scales), 128, torch.float32), expected)
        assert not torch.allclose(unpacked(usual, 128, torch.float32), expected)


@pytest.mark.parametrize("family", ["glm5_next", "qwen3"])
@pytest.mark.parametrize("weights", ["block", "while loading"])
def test_a_model_in_fnuz_says_the_same(checkpoint, family, weights, tmp_path):
    folder, settings = checkpoint(family), dict(kv_cache_dtype="fp8", quantization="fp8")
    if weights == "block":
        folder, _ = quantized_models.make(folder, tmp_path, "block")
    usual = score(folder, prompt(40), **settings)
    with pretending("gfx942"):
        ours = score(folder, prompt(40), **settings)
    assert E4M3_FNUZ in {part.dtype for part in ours.cache}
    assert np.array_equal(ours.logprobs, usual.logprobs) and ours.digests == usual.digests


@pytest.mark.parametrize("family", ["kimi_linear", "llama"])
def test_only_an_8_bit_cache_keeps_unlike_gpus_apart(checkpoint, family):
    def of(target, **settings):
        with pretending(target):
            loaded = load_model(checkpoint(family), CPU, torch.float32, Kernels(CPU), **settings)
        return fingerprint(loaded, loaded.model.cache_layout(16))

    cache, weights = dict(kv_cache_dtype="fp8"), dict(quantization="fp8")
    assert "in e4m3fnuz for prefill" in differences(of("gfx942", **cache), of("gfx950", **cache))
    assert of("gfx950", **cache) == of("sm_90", **cache)
    assert of("gfx942", **weights) == of("sm_90", **weights)
