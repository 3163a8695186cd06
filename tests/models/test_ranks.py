"""Sharded models against transformers, and their caches against one rank's."""

import numpy as np
import pytest
import torch

from disagg.common.errors import ConfigError
from disagg.distributed.tensor_parallel import Ranks
from disagg.kv_cache.parts import CacheLayout, CachePart
from disagg.models.checkpoint import Checkpoint
from disagg.models.loader import load_model
from disagg_kernels.backends import Kernels
from tests.oracle import kimi_k3, quantized_models, tiny_models
from tests.oracle.tiny_models import ALL_FAMILIES, prompt
from tests.support.ranks import CPU, Group, score

TOKENS = prompt(41)


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def group(size, tmp_path_factory):
    group = Group(size, tmp_path_factory.mktemp("group"))
    yield group
    group.close()


def divisible(family, size):
    """Overrides that give a tiny model as many KDA or key-value heads as ranks."""
    if size == 2:
        return {}
    if kda := ALL_FAMILIES[family].get("linear_attn_config"):
        return dict(linear_attn_config=dict(kda, num_heads=size))
    if "linear_num_key_heads" in ALL_FAMILIES[family]:
        return dict(num_key_value_heads=size, linear_num_key_heads=size, linear_num_value_heads=8)
    return dict(num_key_value_heads=size)


def oracle_logprobs(folder, load=tiny_models.load):
    return tiny_models.logprobs(load(folder), TOKENS[:1], [*TOKENS[1:], 0]).numpy()


def check(group, folder, expected=None, **settings):
    alone, ranks = score(folder, TOKENS, **settings), group.score(folder, TOKENS, **settings)
    expected = alone.logprobs if expected is None else expected
    assert np.abs(ranks[0].logprobs - expected).max() < 1e-3
    for rank in ranks:
        assert np.array_equal(rank.logprobs, ranks[0].logprobs)
        assert rank.digests == alone.digests
        assert list(rank.cache) == list(alone.cache)
    for part, whole in alone.cache.items():
        pieces = [rank.cache[part] for rank in ranks]
        if part.split_axis is not None:
            pieces = [np.concatenate(pieces, part.split_axis - len(part.shape))]
        for piece in pieces:
            np.testing.assert_allclose(piece, whole, atol=1e-3, err_msg=part.name)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_every_family(checkpoint, group, size, family):
    folder = checkpoint(family, **divisible(family, size))
    check(group, folder, oracle_logprobs(folder))


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("glm5_next", "block"),
        ("deepseek_v32", "small-block"),
        ("llama", "tensor"),
        ("qwen3_5", "block"),
        ("glm_moe_dsa", "channel"),
        ("kimi_linear", "mxfp4"),
    ],
)
def test_quantized_with_shares_that_end_inside_blocks(
    checkpoint, tmp_path, group, size, family, scheme
):
    source = checkpoint(family, **divisible(family, size))
    folder, twin = quantized_models.make(source, tmp_path, scheme)
    check(group, folder, oracle_logprobs(twin))


def test_quantizing_while_loading_gives_one_model_on_any_ranks(checkpoint, group, size):
    check(group, checkpoint("glm5_next", **divisible("glm5_next", size)), quantization="fp8")


def test_kimi_k3(tmp_path, group):
    folder, twin = quantized_models.make(kimi_k3.make(tmp_path / "k3"), tmp_path, "mxfp4")
    check(group, folder, oracle_logprobs(twin, kimi_k3.load))


def test_a_bias_is_added_once(checkpoint, group, size):
    folder = checkpoint("llama", attention_bias=True, mlp_bias=True, **divisible("llama", size))
    check(group, folder, oracle_logprobs(folder))


def test_a_rank_uses_nothing_outside_its_share(checkpoint, monkeypatch):
    """The other rank's halves are NaN here, and none of that reaches this rank's weights."""
    by_rows = ("embed_tokens", "lm_head", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
    read, converted = Checkpoint.read, []

    def spoiled(self, name, shape):
        tensor = read(self, name, shape).clone()
        if tensor.dim() == 2:
            tensor.chunk(2, 0 if name.split(".")[-2] in by_rows else 1)[0].fill_(torch.nan)
        return tensor

    def watched(tensor, *args, to=torch.Tensor.to, **kwargs):
        converted.append(tensor)
        return to(tensor, *args, **kwargs)

    folder = checkpoint("llama")
    monkeypatch.setattr(Checkpoint, "read", spoiled)
    monkeypatch.setattr(torch.Tensor, "to", watched)
    load_model(folder, CPU, torch.float32, Kernels(CPU), ranks=Ranks(1, 2))
    assert len(converted) > 30 and all(tensor.isfinite().all() for tensor in converted)


@pytest.mark.parametrize(
    ("family", "overrides", "ranks", "named"),
    [
        ("llama", {}, 3, "4 attention heads"),
        (
            "llama",
            dict(hidden_size=96, num_attention_heads=6, num_key_value_heads=3),
            2,
            "3 key-value heads",
        ),
        ("kimi_linear", {}, 4, "2 KDA heads"),
        ("llama", dict(vocab_size=255), 2, "255 tokens of the vocabulary"),
        ("llama", dict(intermediate_size=95), 2, "95 channels of the MLP"),
        ("deepseek_v3", dict(moe_intermediate_size=30), 4, "30 channels of each expert"),
    ],
)
def test_what_does_not_divide_is_named(checkpoint, family, overrides, ranks, named):
    with pytest.raises(ConfigError, match=f"--tensor-parallel {ranks} does not divide the {named}"):
        score(checkpoint(family, **overrides), TOKENS, Ranks(0, ranks))


def test_ranks_without_a_group_cannot_run(checkpoint):
    with pytest.raises(ConfigError, match="needs their process group"):
        score(checkpoint("llama"), TOKENS, Ranks(0, 2))


def test_a_layout_is_one_ranks():
    split = CachePart("split", (3, 4, 5), torch.float32, None, split_axis=1)
    replicated = CachePart("replicated", (6,), torch.bfloat16, 2)
    layout = CacheLayout([(0, split), (1, replicated)], page_size=16, ranks=2)
    assert [p.unit_shape for p in layout.parts] == [(3, 2, 5), (8, 6)]
    assert (layout.ranks, layout.slot_bytes, layout.page_bytes) == (2, 120, 96)
    with pytest.raises(ConfigError, match=r"3 does not divide the 4 heads of .* split"):
        CacheLayout([(0, split)], page_size=16, ranks=3)
