"""Kimi-K3 against its plain fp64 forward."""

import pytest
import torch

from disagg.verify.reference_config import transformers_lacks
from tests.oracle import kimi_k3, quantized_models
from tests.oracle.tiny_models import assert_completion_matches, assert_matches, prompt
from tests.support.engines import make_engine, request, run
from tests.support.fleet import GREEDY, local_fleet, on_a_loop


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kimi_k3.make(tmp_path_factory.mktemp("kimi_k3"))


def check(folder, lengths, twin=None, **settings):
    prompts = [prompt(length) for length in lengths]
    outputs = run(make_engine(folder, **settings), [request(p, 4) for p in prompts], stagger=1)
    for tokens, output in zip(prompts, outputs, strict=True):
        assert len(output) == 4
        assert_matches(kimi_k3.load(twin or folder), tokens, output)


@pytest.mark.parametrize("chunk_size", [7, 512])
def test_as_released(folder, chunk_size, caplog):
    check(folder, [1, 70, 17], chunk_size=chunk_size)
    assert not [r for r in caplog.records if r.name.startswith("disagg") and r.levelname != "INFO"]


@pytest.mark.parametrize(
    "overrides",
    [
        dict(text_only=True, rms_norm_eps=0.3),
        dict(attn_res_block_size=1, activation_situ_linear_beta=None),
        dict(attn_res_block_size=3, latent_moe_use_norm=False, routed_scaling_factor=2.5),
        dict(attn_res_block_size=12, activation_situ_beta=4.0, activation_situ_linear_beta=25.0),
    ],
)
def test_variants(tmp_path, overrides):
    check(kimi_k3.make(tmp_path, **overrides), [45], chunk_size=20)


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.slow)])
def test_with_mxfp4_experts(folder, tmp_path, device, backend):
    quantized, twin = quantized_models.make(folder, tmp_path, "mxfp4")
    check(quantized, [3, 22], twin, chunk_size=19, kernels=backend, device=device.type)


@on_a_loop
async def test_across_a_kv_transfer(folder):
    async with local_fleet(folder, chunk_size=19) as fleet:
        completion = await fleet.client.generate(prompt(50), **GREEDY)
    assert_completion_matches(kimi_k3.load(folder), prompt(50), completion)


def test_the_forward_depends_on_every_kind_of_tensor(folder):
    """Or a tensor could be misread with no test the wiser."""
    forward, tokens, names = kimi_k3.load(folder), torch.tensor([prompt(12)]), {}
    weight = forward.weight
    forward.weight = lambda name, *shape: names.setdefault(name, weight(name))
    expected = forward(tokens, False).logits
    kinds = {
        ".".join(part for part in name.split(".") if not part.isdigit()): name for name in names
    }
    assert len(kinds) > 40
    for kind, changed in kinds.items():
        forward.weight = lambda name, *_, changed=changed: weight(name) * (name != changed)
        if ".experts." not in kind:  # the last expert may go unchosen
            assert (forward(tokens, False).logits - expected).abs().max() > 1e-2, kind


def test_verify_knows_that_transformers_is_no_oracle():
    assert "Kimi-K3" in transformers_lacks(kimi_k3.TEXT)
    assert "Kimi-K3" in transformers_lacks(dict(model_type="kimi_k3", text_config={}))
    bounded = dict(model_type="kimi_linear", linear_attn_config=dict(gate_lower_bound=-5))
    assert "Kimi-K3" in transformers_lacks(bounded)
    assert transformers_lacks(bounded | dict(model_type="glm5_next")) is None
    assert transformers_lacks(dict(model_type="kimi_linear", hidden_act="silu")) is None
