"""Latents in host memory give the output of latents on the device."""

import pytest

from disagg.common.errors import ConfigError
from disagg.common.settings import EngineConfig
from disagg.engine.startup.sizing import size_cache
from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_matches, prompt
from tests.support.engines import ids, make_engine, request, run


def rows(engine, source):
    return engine.metrics.registry.get_sample_value(
        "disagg_host_cache_rows_total", dict(source=source)
    )


@pytest.mark.parametrize("family", ["glm5_next", "glm_moe_dsa"])
def test_slots_and_pages_change_hands(checkpoint, family, device):
    """Each has a layer that shares an indexer. Two prompts share their first pages."""
    settings = dict(device=device.type, chunk_size=30, cache_tokens=192, max_seqs=2)
    engine = make_engine(checkpoint(family), host_cache_gib=1, **settings)
    prompts = [prompt(71), prompt(5), prompt(71)[:40] + prompt(30), prompt(90), prompt(33)]
    replies = run(engine, [request(tokens, 12) for tokens in prompts], stagger=3)
    oracle = tiny_models.load(checkpoint(family))
    for tokens, reply in zip(prompts, replies, strict=True):
        assert_matches(oracle, tokens, reply)
    assert rows(engine, "device") > 0 < rows(engine, "host")


@pytest.mark.parametrize("settings", [dict(kv_cache_dtype="fp8_ds_mla"), dict(dtype="bfloat16")])
def test_other_formats_give_the_same_numbers(checkpoint, settings, device):
    on_device, on_host = (
        run(
            make_engine(
                checkpoint("deepseek_v32"), device=device.type, host_cache_gib=gib, **settings
            ),
            [request(prompt(50), 10)],
        )[0]
        for gib in (None, 1)
    )
    assert ids(on_host) == ids(on_device)
    assert [t.logprob for t in on_host] == pytest.approx([t.logprob for t in on_device], abs=1e-5)


def test_latents_take_no_room_on_the_device(checkpoint):
    cache = make_engine(checkpoint("glm_moe_dsa"), host_cache_gib=1).runner.cache
    layout = cache.layout
    assert layout.host_page_bytes == 4 * 16 * 40 * 4
    assert cache.memory.nbytes < cache.pages * (layout.page_bytes - layout.host_page_bytes) + 2048

    def sized(budget=1 << 30, **settings):
        config = EngineConfig("model", host_cache_gib=1, page_size=16, **settings)
        return size_cache(config, layout, 1 << 16, budget)

    assert sized().pages == (1 << 30) // layout.host_page_bytes
    assert (1 << 26) - layout.page_bytes < sized(1 << 26).device_bytes <= 1 << 26
    with pytest.raises(ConfigError, match=r"--host-cache-gib 1 holds \d+ tokens"):
        sized(cache_tokens=1 << 21)


@pytest.mark.parametrize("family", ["deepseek_v3", "llama"])
def test_a_model_without_sparse_attention_is_refused(checkpoint, family):
    with pytest.raises(ConfigError, match="--host-cache-gib is for sparse MLA"):
        make_engine(checkpoint(family), host_cache_gib=1)


def test_more_than_the_host_has_is_refused(checkpoint):
    with pytest.raises(ConfigError, match="MiB is available"):
        make_engine(checkpoint("glm_moe_dsa"), host_cache_gib=1 << 20, cache_tokens=1 << 38)
