"""Quantized checkpoints against transformers on the numbers that they stand for."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg.common import hub
from disagg.common.errors import ConfigError, ModelError
from disagg.models.footprint import held_bytes
from disagg.models.loader import load_model
from disagg_kernels.backends import Kernels
from tests.oracle import make_slice, quantized_models, tiny_models
from tests.oracle.quantized_models import blocks, compressed
from tests.oracle.tiny_models import ALL_FAMILIES, assert_matches, prompt
from tests.support.engines import make_engine, request, run
from tests.support.ranks import CPU, score
from tests.support.verifying import dequantized_tensors

TOKENS = prompt(41)
# What --quantization fp8 leaves in the model's dtype.
PLAIN = "kv_b_proj", "f_b_proj", "g_b_proj", "indexer.wk", "weights_proj"


def check(folder, twin, **settings):
    (output,) = run(make_engine(folder, chunk_size=19, **settings), [request(prompt(22), 3)])
    assert_matches(tiny_models.load(twin), prompt(22), output)


def load(folder, **settings):
    return load_model(folder, CPU, torch.float32, Kernels(CPU), **settings)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *((family, "small-block") for family in ALL_FAMILIES),
        ("deepseek_v32", "exponents"),
        ("glm5_next", "channel"),
        ("llama", "tensor"),
        ("deepseek_v3", "tensor"),
        ("kimi_linear", "mxfp4"),
        ("kimi_linear", "int4"),
        ("glm5_next", "nvfp4"),
        ("llama", "nvfp4-divided"),
    ],
)
def test_it_is_the_dequantized_model(checkpoint, tmp_path, family, scheme):
    folder, twin = quantized_models.make(checkpoint(family), tmp_path, scheme)
    check(folder, twin)
    for_oracle = dequantized_tensors(folder)
    for name, tensor in load_file(twin / "model.safetensors").items():
        torch.testing.assert_close(for_oracle[name], tensor)


def test_edge_blocks_of_128_are_partial(checkpoint, tmp_path):
    """600 rows under 5 scales could also be read as blocks of 120."""
    source = checkpoint("deepseek_v3", hidden_size=160, intermediate_size=600, num_hidden_layers=2)
    check(*quantized_models.make(source, tmp_path, "block"))


@pytest.mark.parametrize("fp8", make_slice.FP8_BLOCKS)
def test_a_slice_in_fp8_is_the_same_slice_rounded(tmp_path, fp8):
    widths = dict(
        vocab_size=256, hidden_size=160, intermediate_size=144, moe_intermediate_size=16,
        num_attention_heads=2, linear_num_heads=2, linear_head_dim=16, kv_lora_rank=96,
        num_hidden_layers=4, num_experts=8,
    )  # fmt: skip
    make_slice.make("kimi-linear", tmp_path / "plain", **widths)
    make_slice.make("kimi-linear", tmp_path / "fp8", fp8=fp8, **widths)
    (plain,) = hub.weight_files(tmp_path / "plain")
    rounded = dequantized_tensors(tmp_path / "fp8")
    errors = [(rounded[name] - x).norm() / x.norm() for name, x in load_file(plain).items()]
    assert 0.02 < max(errors) < 0.04
    assert np.isfinite(score(tmp_path / "fp8", TOKENS).logprobs).all()


def test_one_input_may_feed_quantized_and_plain_projections(checkpoint, tmp_path):
    source = checkpoint("llama", attention_bias=True, mlp_bias=True, rope_parameters=None)
    check(*quantized_models.make(source, tmp_path, "small-block", spared=["k_proj", "up_proj"]))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["small-block", "channel", "mxfp4"])
def test_on_triton(checkpoint, tmp_path, device, scheme):
    small = checkpoint("deepseek_v3", num_hidden_layers=2, n_routed_experts=8)
    source = small if device.type == "cpu" else checkpoint("glm5_next")
    folders = quantized_models.make(source, tmp_path, scheme)
    check(*folders, kernels="triton", device=device.type)


@pytest.mark.parametrize("family", ["glm5_next", "kimi_linear", "qwen3"])
def test_quantizing_while_loading(checkpoint, tmp_path, family):
    _, twin = quantized_models.make(checkpoint(family), tmp_path, "channel", spared=PLAIN)
    expected = tiny_models.logprobs(tiny_models.load(twin), TOKENS[:1], [*TOKENS[1:], 0])
    quantized = score(checkpoint(family), TOKENS, quantization="fp8")
    assert np.abs(quantized.logprobs - expected.numpy()).max() < 1e-3
    assert not set(quantized.digests) & set(score(checkpoint(family), TOKENS).digests)


@pytest.mark.parametrize(("scheme", "bits"), [("block", 8.1), ("channel", 8.7), ("mxfp4", 4.25)])
def test_weights_stay_quantized(checkpoint, tmp_path, scheme, bits):
    def grown(experts):
        source = checkpoint("deepseek_v3", n_routed_experts=experts)
        folder, _ = quantized_models.make(source, tmp_path / str(experts), scheme)
        router = 3 * experts * (64 + 1) * 4
        return held_bytes(load(folder).model) - router

    assert 0 < (grown(16) - grown(8)) * 8 / (3 * 8 * 3 * 64 * 32) <= bits


def test_the_digest_follows_the_scales(checkpoint, tmp_path):
    folder, _ = quantized_models.make(checkpoint("llama"), tmp_path, "block")
    before = load(folder).weights_digest
    assert load(folder, quantization="fp8").weights_digest == before
    edit_tensors(folder, lambda t: t["model.layers.2.mlp.up_proj.weight_scale_inv"].mul_(2))
    assert load(folder).weights_digest != before


@pytest.mark.parametrize("spelling", ["{}_scale", "{0}_proj.{0}_scale"])
def test_an_8_bit_cache_uses_the_checkpoints_scales(checkpoint, tmp_path, spelling):
    scales = dict(k=0.013, v=0.021)
    extra = {
        f"model.layers.0.self_attn.{spelling.format(kind)}": torch.tensor(scale)
        for kind, scale in scales.items()
    }
    folder, twin = quantized_models.make(checkpoint("llama"), tmp_path, "tensor", extra=extra)
    exact, rounded = score(folder, TOKENS), score(folder, TOKENS, kv_cache_dtype="fp8")
    assert np.abs(exact.logprobs - score(twin, TOKENS).logprobs).max() < 1e-3
    for wide, narrow, scale in zip(
        exact.cache.values(), rounded.cache.values(), scales.values(), strict=True
    ):
        expected = (torch.tensor(wide[0]) / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert np.array_equal(narrow[0], expected.float().numpy())
    unscaled = score(twin, TOKENS, kv_cache_dtype="fp8")
    errors = [np.abs(x.logprobs - exact.logprobs).mean() for x in (rounded, unscaled)]
    assert errors[0] < 1.5 * errors[1]


def edit_tensors(folder, edit):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


FP8 = dict(num_bits=8, strategy="channel")


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        (dict(quant_method="gptq"), "quant_method = 'gptq' is not implemented; these are: fp8"),
        (dict(quant_method="modelopt", quant_algo="W4A8_AWQ"), "W4A8_AWQ"),
        (blocks(128) | dict(fmt="e5m2"), "e5m2"),
        (blocks(96), "weight_block_size = .* two powers of two"),
        (compressed("marlin-24", FP8), "marlin-24"),
        (compressed("pack-quantized", dict(type="int", num_bits=4, strategy="channel")), "channel"),
        (compressed("naive-quantized", FP8 | dict(type="int")), "type = 'int'"),
        (compressed("float-quantized", FP8 | dict(symmetric=False)), "symmetric"),
        (compressed("mixed-precision", dict(num_bits=4, group_size=16)), "group_size = 16"),
        (compressed("dense", FP8) | dict(transform_config=dict(u=1)), "transform_config"),
        (compressed("dense", FP8) | dict(kv_cache_scheme=dict(strategy="attn_head")), "attn_head"),
        ("fp8", "quantization_config = 'fp8' must be an object"),
    ],
)
def test_a_scheme_that_is_lacking_is_named_before_any_weight_is_read(tmp_path, declared, named):
    config = dict(model_type="llama", quantization_config=declared)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=named):
        load(tmp_path)


UP = "model.layers.1.mlp.experts.3.up_proj.weight"


def widen(tensors, name):
    tensors[name] = tensors[name].float()
    del tensors[name + "_scale_inv"]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t.pop(UP + "_scale_inv"), f"{UP} is torch.float8_e4m3fn, but has no"),
        (lambda t: t.update({UP + "_scale_inv": torch.ones(1)}), r"\[1\], but .* \[2, 4\]"),
        (lambda t: t.update({UP + "_scale_inv": torch.ones(4, 2)}), r"\[4, 2\], not \[2, 4\]"),
        (lambda t: t.update({UP: t[UP].float().to(torch.float8_e5m2)}), "is torch.float8_e5m2"),
        (lambda t: t.update({UP: t[UP].float()}), "experts.3.up_proj is not quantized as"),
        (lambda t: widen(t, UP.replace("up_", "down_")), "experts.3.down_proj is not quantized as"),
        (lambda t: t.update({UP + "_zero_point": torch.ones(1)}), "does not use: .*zero_point"),
        (lambda t: t[UP].view(torch.uint8)[-1, -1].fill_(0x7F), "experts.3.up_proj .* is NaN"),
        (lambda t: t[UP].view(torch.uint8)[3, 5].fill_(0xFF), "experts.3.up_proj .* is NaN"),
    ],
)
def test_a_bad_quantized_tensor_is_named(checkpoint, tmp_path, edit, named):
    source = checkpoint("deepseek_v3", num_hidden_layers=2, n_routed_experts=8)
    folder, _ = quantized_models.make(source, tmp_path, "small-block")
    edit_tensors(folder, edit)
    with pytest.raises(ModelError, match=named):
        load(folder)


def test_a_flag_that_does_not_apply_is_refused(checkpoint, tmp_path):
    with pytest.raises(ConfigError, match="--quantization awq is not implemented"):
        load(checkpoint("llama"), quantization="awq")
    folder, _ = quantized_models.make(checkpoint("kimi_linear"), tmp_path, "mxfp4")
    with pytest.raises(ConfigError, match="this one is MXFP4"):
        load(folder, quantization="fp8")


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["glm5_next", "deepseek_v32", "kimi_linear", "qwen3"])
def test_float16_is_as_near_as_transformers_in_float16(checkpoint, device, family, backend):
    """Within top-k, where rounding cannot change the indexer's choice."""
    folder, tokens = checkpoint(family), TOKENS[:15]
    exact, theirs = (
        tiny_models.logprobs(tiny_models.load(folder, dtype=d), tokens[:1], [*tokens[1:], 0])
        for d in (torch.float32, torch.float16)
    )
    ours = score(folder, tokens, dtype=torch.float16, backend=backend, device=device).logprobs
    ours = torch.tensor(ours)
    assert (ours - exact).abs().mean() < 1.5 * (theirs - exact).abs().mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype"), [("deepseek_v3", torch.float16), ("qwen3", torch.bfloat16)]
)
def test_all_in_8_bits_on_triton(checkpoint, device, family, dtype):
    """Weights, cache, and the inputs of the first chunk. Rounding the inputs is one more error
    like that of the weights, and independent errors add in squares."""
    folder, tokens = checkpoint(family, num_hidden_layers=2), prompt(140)
    settings = dict(dtype=dtype, device=device, quantization="fp8", kv_cache_dtype="fp8")
    exact = score(folder, tokens).logprobs
    ours, reference = (
        np.abs(score(folder, tokens, backend=backend, **settings).logprobs - exact).mean()
        for backend in ("triton", "reference")
    )
    assert ours < 2**0.5 * reference
