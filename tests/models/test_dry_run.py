"""The dry run's figures against models that are really loaded."""

import gc
import shutil
from dataclasses import replace

import pytest
import torch

from disagg.common import hub
from disagg.common.errors import ConfigError, ModelError
from disagg.common.layout import Layout
from disagg.common.settings import EngineConfig, ServeConfig
from disagg.distributed.tensor_parallel import Ranks
from disagg.engine.startup.memory_plan import MemoryPlan
from disagg.models.footprint import held_bytes, outline_model
from disagg.models.loader import load_model
from disagg_kernels.backends import Kernels
from tests.oracle import kimi_k3, make_slice, quantized_models, released
from tests.oracle.tiny_models import ALL_FAMILIES, prompt
from tests.support.dry_run import dry_run
from tests.support.engines import SMALL, make_engine
from tests.support.fleet import GREEDY, local_fleet, on_a_loop
from tests.support.service import disagg

CPU = torch.device("cpu")


def loaded_bytes(folder, dtype, ranks, **settings):
    """Of the tensors that loading leaves alive, as the garbage collector sees them."""
    gc.freeze()  # hides every object that exists now
    try:
        loaded = load_model(folder, CPU, dtype, Kernels(CPU), ranks=Ranks(0, ranks), **settings)
        gc.collect()
        storages = {x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor}
    finally:
        gc.unfreeze()
    assert loaded.model.blocks
    return sum(storage.nbytes() for storage in storages)


def check(folder, dtype="float32", ranks=1, **settings):
    config = EngineConfig(str(folder), dtype=dtype, **settings)
    found = MemoryPlan(hub.read_config(str(folder)), config, 100, Layout(ranks))
    assert found.weight_bytes == loaded_bytes(folder, getattr(torch, dtype), ranks, **settings)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_weight_bytes_of_every_family(checkpoint, family):
    check(checkpoint(family))
    check(checkpoint(family), "bfloat16", ranks=2, quantization="fp8")


@pytest.mark.parametrize("scheme", quantized_models.CONFIGS)
def test_weight_bytes_of_quantized_checkpoints(tmp_path, scheme):
    source = kimi_k3.make(tmp_path / "k3", num_hidden_layers=3)
    spared = "0.self_attn.b_proj", "shared_experts.down_proj"
    folder, _ = quantized_models.make(source, tmp_path, scheme, spared)
    check(folder, "bfloat16")
    check(folder, "bfloat16", ranks=2)


@pytest.mark.parametrize("family", [*ALL_FAMILIES, "k3", "drafting"])
def test_stages_hold_what_their_ranks_build(checkpoint, drafting, family):
    drafts, layout = family == "drafting", Layout(2, pipeline=2)
    folder = drafting("glm5_next") if drafts else family != "k3" and checkpoint(family)
    document = hub.read_config(str(folder)) if folder else released.k3(layers=4)
    config = EngineConfig("m", dtype="bfloat16", speculative_tokens=drafts)
    for stage, rank in zip(MemoryPlan(document, config, 1, layout).stages, (3, 1), strict=True):
        built = outline_model(document, torch.bfloat16, ranks=Ranks.of(layout, rank), drafts=drafts)
        assert (stage.layers, stage.weight_bytes) == (built.layers, held_bytes(built))
        assert stage.cache.parts == built.cache_layout(64).parts


def test_a_draft_layer_and_a_host_cache(drafting, capsys):
    folder, settings = drafting("glm5_next"), dict(speculative_tokens=2, host_cache_gib=1)
    config = ServeConfig(str(folder), **SMALL, **settings)
    found = MemoryPlan(hub.read_config(str(folder)), config, 100)
    assert found.weight_bytes == loaded_bytes(folder, torch.float32, 1, drafts=True)
    cache = make_engine(folder, **settings).runner.cache
    staged = 1024 * 32 * 4  # one layer's latents, of the longest context
    held = staged + sum(x.nbytes for x in (*cache.tensors, cache.device_buffer, cache.uncommitted))
    assert found.cache_bytes + found.host_bytes == held
    assert dry_run(config)
    prefill, decode = capsys.readouterr().out.split("decode:")
    assert "host memory" in decode and "host memory" not in prefill


@on_a_loop
async def test_cache_and_moved_bytes_are_a_real_fleets(checkpoint):
    folder = checkpoint("glm5_next")
    async with local_fleet(folder, kv_transport="grpc") as fleet:
        await fleet.client.generate(prompt(71), **GREEDY)
        engine = fleet.engine("decode")
        labels = {"transport": "grpc"}
        moved = engine.metrics.registry.get_sample_value("disagg_kv_transfer_bytes_total", labels)
    document, config = hub.read_config(str(folder)), EngineConfig(str(folder), **SMALL)
    one, two = (MemoryPlan(document, config, 71, Layout(ranks)) for ranks in (1, 2))
    assert one.moved_bytes == two.moved_bytes == one.request_bytes == moved
    assert one.cache_bytes == sum(tensor.nbytes for tensor in engine.runner.cache.tensors)
    assert two.token_bytes == one.token_bytes and two.state_bytes < 0.6 * one.state_bytes


@pytest.fixture
def config_only(tmp_path):
    make_slice.write_config("kimi-linear", tmp_path)
    return str(tmp_path)


def test_whether_kimi_linear_fits(config_only, capsys):
    """49.1 billion parameters, which is 91.5 GiB in bf16."""
    config = ServeConfig(config_only)
    assert not dry_run(config, gpu_memory=79)
    assert "91.5 GiB" in (printed := capsys.readouterr().out) and "does not fit" in printed
    assert dry_run(replace(config, quantization="fp8"), gpu_memory=79, request_tokens=64)
    # 7 layers of 576 values a token; 20 of a state and a history of 3, for 32 heads of 128
    moved = 64 * 7 * 576 * 2 + 20 * 32 * 128 * (128 * 4 + 3 * 3 * 2)
    assert f"64 tokens moves 41.9 MiB ({moved:,} bytes)" in capsys.readouterr().out
    assert not dry_run(replace(config, prefill_tensor_parallel=2), gpu_memory=79)
    assert (
        "prefill: workers 1, ranks in each 2" in (printed := capsys.readouterr().out)
        and "  fits" in printed
    )
    assert dry_run(ServeConfig(config_only, prefill=0, tensor_parallel=2), gpu_memory=79)
    assert "moves 0 bytes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "tokens", "reason"),
    [
        (dict(max_model_len=500), 501, "at most 500 tokens"),
        (dict(cache_tokens=1 << 30), 1, "GiB short"),
        (dict(max_model_len=2000), 1, "past the model's 1024 positions"),
    ],
)
def test_why_it_does_not_fit(checkpoint, capsys, settings, tokens, reason):
    config = ServeConfig(str(checkpoint("llama")), **settings)
    assert not dry_run(config, request_tokens=tokens, gpu_memory=8)
    assert reason in capsys.readouterr().out


def test_gpu_memory_utilization_and_overrides_change_the_plan(config_only):
    config = ServeConfig(config_only, prefill=0, quantization="fp8")
    assert dry_run(config, gpu_memory=79)
    halved = replace(config, gpu_memory_utilization=0.5)
    assert not dry_run(halved, gpu_memory=79)
    assert dry_run(replace(halved, hf_overrides={"moe_intermediate_size": 256}), gpu_memory=79)


def test_the_command(config_only):
    flags = "--dry-run", "--gpu-memory", 79, "--tensor-parallel"
    one, two = (disagg("serve", config_only, *flags, ranks) for ranks in (1, 2))
    assert (one.returncode, two.returncode) == (1, 0) and "ranks in each 2" in two.stdout


def test_bad_input_is_named(checkpoint, tmp_path):
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    config = ServeConfig(str(tmp_path))
    assert dry_run(config)
    for settings, named in [
        (dict(request_tokens=0), "--request-tokens"),
        (dict(gpu_memory=float("nan")), "--gpu-memory"),
    ]:
        with pytest.raises(ConfigError, match=named):
            dry_run(config, **settings)
    with pytest.raises(ConfigError, match="--tensor-parallel 3 does not divide the 4 attention"):
        dry_run(replace(config, decode_tensor_parallel=3))
    with pytest.raises(ConfigError, match="--quantization must be one of fp8, not 'int4'"):
        replace(config, quantization="int4")
    with pytest.raises(ModelError, match="no such folder"):
        dry_run(ServeConfig(str(tmp_path / "absent")))
