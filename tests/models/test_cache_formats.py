"""Whole models on 8-bit caches."""

import numpy as np
import pytest
import torch

from disagg.client import RequestError
from disagg.common.errors import ConfigError
from disagg.engine.request import SamplingParams
from disagg.models.footprint import held_under
from disagg.models.layers.gqa import Gqa
from disagg.models.layers.indexer import Indexer
from disagg.models.layers.mla import Mla
from disagg_kernels.rope import gqa_cache_write, rope_cache_write
from tests.oracle.tiny_models import prompt
from tests.support.engines import make_engine, request, run
from tests.support.fleet import GREEDY, local_fleet, on_a_loop

PACKED, E4M3 = dict(kv_cache_dtype="fp8_ds_mla"), torch.float8_e4m3fn
FAMILIES = pytest.mark.parametrize("family", ["glm5_next", "deepseek_v32", "kimi_linear", "qwen3"])


def logprobs(engine, lengths, new):
    """[requests, steps, vocabulary]. The tokens are drawn blindly, so they agree between runs."""
    vocabulary, blind = engine.runner.model.vocab_size, SamplingParams(temperature=1e9)
    requests = [request(prompt(n), new, logprobs=vocabulary, sampling=blind) for n in lengths]
    return np.array(
        [
            [np.array(token.top_logprobs)[np.argsort(token.top_ids)] for token in output]
            for output in run(engine, requests, stagger=1)
        ]
    )


def round_what_is_written(engine, pow2):
    """Makes an fp32 cache hold the values that an 8-bit one would stand for."""
    write_mla, write_gqa = map(
        engine.runner.model.kernels.bind, (rope_cache_write, gqa_cache_write)
    )

    def mla(q, latent, key, rotation, cache, rows, scale_format):
        scale = latent.abs().amax(1, keepdim=True).double() / 448
        scale = (2 ** scale.log2().ceil() if pow2 else scale).float()
        write_mla(q, (latent / scale).to(E4M3).float() * scale, key, rotation, cache, rows)
        cache[..., latent.shape[1] :] = cache[..., latent.shape[1] :].bfloat16()
        return q

    def gqa(q, k, v, rotation, cache, rows):
        write_gqa(q, k, v, rotation, cache, rows)
        for pool in cache[:2]:
            pool.copy_(pool.to(E4M3))
        return q

    for block in engine.runner.model.blocks:
        if write := {Mla: mla, Gqa: gqa}.get(type(block.attention)):
            block.attention._write = write


@FAMILIES
def test_rounding_is_all_that_changes(checkpoint, family):
    """Within top-k, where the indexer's own rounding selects the same rows."""
    plain, imitation = make_engine(checkpoint(family)), make_engine(checkpoint(family))
    round_what_is_written(imitation, pow2=family != "glm5_next")
    rounded = logprobs(make_engine(checkpoint(family), kv_cache_dtype="fp8"), [3, 11], 5)
    assert np.abs(rounded - logprobs(imitation, [3, 11], 5)).max() < 1e-3
    assert np.abs(rounded - logprobs(plain, [3, 11], 5)).max() > 1e-2


@pytest.mark.parametrize("family", ["glm5_next", "deepseek_v32"])
def test_rotated_keys_and_queries_select_nearly_the_same_rows(checkpoint, family):
    """Recall of the first indexer's 16 rows, of 60 to 200, against its choice without rounding."""

    def selections(**settings):
        engine, seen = make_engine(checkpoint(family), **settings), []
        indexer = next(held_under(engine.runner.model.blocks, Indexer))
        indexer._select = lambda *a, own=indexer._select: seen.append(own(*a)) or seen[-1]
        assert (indexer._hadamard is not None) == bool(settings)
        run(engine, [request(prompt(200), 1)])
        return [set(rows.tolist()) for rows in torch.cat([s.rows for s in seen])[60:]]

    pairs = zip(selections(**PACKED), selections(), strict=True)
    assert np.mean([len(ours & exact) / len(exact) for ours, exact in pairs]) > 0.9


@FAMILIES
@pytest.mark.slow
def test_triton_reads_and_writes_as_the_reference(checkpoint, device, family):
    settings = dict(kv_cache_dtype="fp8", chunk_size=19, device=device.type)
    ours, expected = (
        logprobs(make_engine(checkpoint(family), kernels=backend, **settings), [3, 22], 3)
        for backend in ("triton", "reference")
    )
    assert np.abs(ours - expected).max() < 1e-3


@pytest.mark.parametrize("family", ["glm5_next", "deepseek_v32"])
@on_a_loop
async def test_packed_pages_cross_the_wire_as_they_are(checkpoint, family):
    folder, tokens = checkpoint(family), prompt(71)
    colocated = make_engine(folder, chunk_size=19, **PACKED)
    (expected,) = run(colocated, [request(tokens, GREEDY["max_tokens"])])
    async with local_fleet(folder, chunk_size=19, kv_transport="grpc", **PACKED) as fleet:
        completion = await fleet.client.generate(tokens, **GREEDY)
        registry = fleet.engine("decode").metrics.registry
        moved = registry.get_sample_value("disagg_kv_transfer_bytes_total", {"transport": "grpc"})
    assert [step.logprob for step in completion.logprobs] == pytest.approx(
        [token.logprob for token in expected], abs=1e-5
    )
    layout = colocated.runner.cache.layout
    assert moved == 5 * layout.page_bytes + layout.slot_bytes
    assert layout.page_bytes < make_engine(folder).runner.cache.layout.page_bytes / 2


@pytest.mark.parametrize(
    ("family", "default", "other"),
    [
        ("glm_moe_dsa", "arbitrary_fp32", "pow2_fp32"),
        ("deepseek_v32", "pow2_fp32", "arbitrary_fp32"),
    ],
)
@on_a_loop
async def test_the_scale_format_is_in_the_fingerprint(checkpoint, family, default, other):
    async with local_fleet(
        checkpoint(family), decode=dict(kv_scale_format=other), **PACKED
    ) as fleet:
        named = f"cache format is fp8_ds_mla with {default} scales for prefill and .* {other}"
        with pytest.raises(RequestError, match=named):
            await fleet.client.generate(prompt(20), **GREEDY)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", PACKED, "fp8_ds_mla is for MLA models"),
        ("llama", dict(kv_cache_dtype="fp8", kv_scale_format="pow2_fp32"), "needs an MLA model"),
        ("glm5_next", dict(kv_scale_format="pow2_fp32"), "needs .* --kv-cache-dtype fp8_ds_mla"),
    ],
)
def test_a_format_that_does_not_apply_is_refused(checkpoint, family, settings, message):
    with pytest.raises(ConfigError, match=message):
        make_engine(checkpoint(family), **settings)
