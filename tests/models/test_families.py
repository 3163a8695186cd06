"""Every family against transformers, through the engine."""

import pytest
import torch

from disagg.kv_cache.pools import CachePools
from disagg_kernels.batch import PADDING, Batch, Span
from tests.oracle import tiny_models
from tests.oracle.tiny_models import ALL_FAMILIES, FAMILIES, assert_matches, prompt
from tests.support.engines import make_engine, poison, request, run
from tests.support.families import every_family

YARN = dict(rope_type="yarn", rope_theta=5e4, factor=4.0, original_max_position_embeddings=32)
# The interpreter takes up to a minute over a family. These two have most of the kernels.
QUICK = "glm5_next", "qwen3"


def check(folder, lengths, max_tokens=6, **settings):
    oracle, prompts = tiny_models.load(folder), [prompt(length) for length in lengths]
    requests = [request(p, max_tokens) for p in prompts]
    outputs = run(make_engine(folder, **settings), requests, stagger=1)
    for tokens, output in zip(prompts, outputs, strict=True):
        assert len(output) == max_tokens
        assert_matches(oracle, tokens, output)


@pytest.mark.parametrize(
    ("family", "chunk_size"),
    [(f, size) for f in ALL_FAMILIES for size in ((1, 7, 512) if f in FAMILIES else (7,))],
)
def test_any_chunk_size(checkpoint, family, chunk_size):
    """Token by token, in several chunks and in one; staggered, so that batches are mixed."""
    check(checkpoint(family), [1, 70, 17, 3], chunk_size=chunk_size)


@every_family(QUICK)
def test_on_triton_in_mixed_batches(checkpoint, device, family):
    lengths = [3, 22] if device.type == "cpu" else [1, 70, 3, 150, 17]
    settings = dict(device=device.type, kernels="triton", chunk_size=19)
    check(checkpoint(family), lengths, 3 if device.type == "cpu" else 12, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "bailing_hybrid"])
def test_the_other_kinds_of_layer_on_triton(checkpoint, device, family):
    short = {key: x[2:] for key, x in ALL_FAMILIES[family].items() if isinstance(x, list)}
    lengths = [3, 18] if device.type == "cpu" else [1, 70, 3, 150, 17]
    settings = dict(device=device.type, kernels="triton", chunk_size=19)
    check(checkpoint(family, num_hidden_layers=2, **short), lengths, 2, **settings)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", dict(attention_bias=True, mlp_bias=True, rope_parameters=None)),
        ("llama", dict(rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=3.0))),
        ("qwen3", dict(rope_parameters=YARN, tie_word_embeddings=False)),
        ("qwen3_moe", dict(norm_topk_prob=False, decoder_sparse_step=2, mlp_only_layers=[])),
        ("qwen3_5", dict(tie_word_embeddings=True, linear_num_value_heads=2, rms_norm_eps=0.3)),
        ("qwen3_next", dict(rope_parameters=dict(YARN, partial_rotary_factor=0.25))),
        ("bailing_hybrid", dict(q_lora_rank=None, kda_safe_gate=False, rms_norm_eps=0.3)),
        ("deepseek_v3", dict(rope_interleave=False, q_lora_rank=None, norm_topk_prob=False)),
        ("deepseek_v3", dict(rope_parameters=dict(YARN, mscale=0.7, mscale_all_dim=1.3))),
        ("deepseek_v3", dict(rms_norm_eps=0.3, n_shared_experts=2)),
        ("kimi_linear", dict(rms_norm_eps=0.3, q_lora_rank=48)),
        ("glm_moe_dsa", dict(indexer_types=None, index_topk_freq=2, rms_norm_eps=0.3)),
        ("glm5_next", dict(rms_norm_eps=0.3, index_kpool=8, hc_mult=3)),
        ("glm5_next", dict(index_kpool=1)),
    ],
)
def test_variants(checkpoint, family, overrides):
    check(checkpoint(family, **overrides), [45], chunk_size=20)


@pytest.mark.parametrize("family", ["glm5_next", "kimi_linear"])
def test_a_slot_keeps_nothing_of_its_last_request(checkpoint, family):
    check(checkpoint(family), [90, 1], max_seqs=1)


@pytest.mark.parametrize("family", ["glm5_next", "deepseek_v32", "kimi_linear", "qwen3", "qwen3_5"])
def test_a_step_may_keep_only_some_of_its_tokens(checkpoint, device, family):
    """Wrong guesses and padding rows leave no trace."""
    folder, tokens = checkpoint(family), prompt(34)
    model = make_engine(folder, device=device.type).runner.model
    cache = CachePools(model.cache_layout(16), pages=4, slots=2, device=device, queries=4)
    poison(cache)

    def forward(new, span, *padding):
        batch = Batch.build([span, *padding], 16, device)
        ids = torch.tensor(new + [0] * len(padding), device=device)
        return model.logits(model.forward(ids, model.begin(batch, cache))).log_softmax(-1).cpu()

    expected = tiny_models.logprobs(tiny_models.load(folder), tokens[:1], [*tokens[1:], 0])
    forward(tokens[:26], Span(0, 26, [2, 0, 1], slot=0))
    cached = 26
    for kept in (1, 0, 4, 3):
        new = tokens[cached : cached + kept] + [99] * (4 - kept)
        result = forward(new, Span(cached, 4, [2, 0, 1], 0, decoding=True, kept=kept), PADDING)
        assert torch.allclose(result[:kept], expected[cached : cached + kept], atol=1e-3)
        cached += kept
        if cache.uncommitted:
            cache.uncommitted.accepted[0] = kept
    assert all(tensor[:, -1].isnan().all() for tensor in cache.tensors)
