"""The adapters against AITER's source. They skip unless it is installed, or --aiter names it."""

import logging
import re
from unittest import mock

import pytest
import torch

from disagg.common.errors import ConfigError
from disagg.common.settings import EngineConfig
from disagg.engine.startup.builder import start_engine
from disagg_kernels import attention, indexer, kda, mla, moe, quantized, rope
from disagg_kernels.backends import OPERATIONS, BackendError, Kernels
from disagg_kernels.batch import Span
from disagg_kernels.checks import check_binding
from disagg_kernels.indexer import Selection
from disagg_kernels.packing import E4M3
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.targets import e4m3_of
from tests.oracle import tiny_models
from tests.support.aiter import aiter_on, find_source
from tests.support.aiter.stand_ins import decode_head_counts
from tests.support.engines import SMALL, ids, poison, request, run
from tests.support.kda import Problem
from tests.support.tensors import assert_near, sequences_of

pytestmark = pytest.mark.slow

CPU, BF16 = torch.device("cpu"), torch.bfloat16


@pytest.fixture
def source(pytestconfig):
    return find_source(pytestconfig)


@pytest.fixture(autouse=True)
def calls(source, pytestconfig):
    with aiter_on(pytestconfig.getoption("--aiter-gpu"), source) as called:
        yield called


def stacks(block=None, width=128):
    def outline(rows, columns):
        values = torch.empty(4, rows, columns, dtype=E4M3 if block else BF16, device="meta")
        if not block:
            return values
        high, wide = block[0], block[1] or columns
        scales = torch.empty(4, rows // high, columns // wide, device="meta")
        return Quantized(values, scales, (high, wide))

    weights = outline(2 * width, 256), outline(256, width)
    return dict(weights=weights, active=2, limit=None, four_bit=False)


GQA = dict(heads=4, kv_heads=2, key_dim=64, value_dim=64, stored=BF16)
MLA = dict(heads=16, rank=512, shared=64, scales=None, key_dim=192, value_dim=128, pairs=True)
INDEX = dict(heads=32, head_dim=128, kept=8, pool=1, scales="pow2_fp32")
KDA = dict(heads=2, head_dim=128, lower_bound=-5.0)
FLASH, ROTATE = {"flash_attn_varlen_func"}, {"fused_qk_rope_cat_and_cache_mla"}
SELECT = {"fp8_mqa_logits", "top_k_per_row_prefill"}


def name_of(value):
    return getattr(value, "name", "")


@pytest.mark.parametrize(
    ("op", "traits", "expected"),
    [
        (attention.gqa_prefill, GQA, FLASH),
        (attention.gqa_prefill, GQA | dict(stored=E4M3), FLASH),
        (mla.dense_mla_prefill, MLA | dict(heads=2), FLASH),
        (mla.dense_mla_prefill, MLA | dict(heads=2, scales="pow2_fp32"), FLASH),
        (mla.dense_mla_decode, MLA, {"mla_decode_fwd"}),
        (mla.sparse_mla, MLA | dict(heads=32), {"unified_attention_sparse_mla"}),
        (rope.rope_cache_write, MLA | dict(heads=3), ROTATE),
        (rope.rope_cache_write, MLA | dict(heads=3, pairs=False), ROTATE),
        (indexer.index_select, INDEX, SELECT),
        (indexer.index_select, INDEX | dict(pool=4), SELECT),
        (kda.kda_prefill, KDA, {"chunk_kimi_delta_attn"}),
        (moe.moe_experts, stacks(), {"fused_moe"}),
        (quantized.quantised_experts, stacks((128, 128)), {"fused_moe"}),
        (quantized.quantised_experts, stacks((1, None)), {"fused_moe"}),
    ],
    ids=name_of,
)
def test_each_adapter_agrees_with_the_reference(op, traits, expected, calls, monkeypatch):
    monkeypatch.setattr("disagg_kernels.attention.triton_flash.PIECE_TOKENS", 48)
    monkeypatch.setattr("disagg_kernels.rope.aiter.CALL_TOKENS", 32)
    monkeypatch.setattr("disagg_kernels.indexer.aiter.SCRATCH_SCORES", 1000)
    if traits.get("stored") == E4M3:
        traits = traits | dict(stored=e4m3_of(CPU))
    kernels = Kernels(CPU, "auto", {op.name: "aiter"})
    kernels.bind(op, dtype=BF16, **traits)
    (binding,) = kernels.take_bindings()
    finding = check_binding(binding, CPU, 32, sizes=(3, 37))
    assert finding.passed and finding.backend == "aiter", str(finding)
    assert finding.error < 1e-2 and calls == expected


@pytest.mark.parametrize(
    ("op", "traits", "reason"),
    [
        (attention.gqa_prefill, GQA | dict(key_dim=96, value_dim=96), "heads of 64, 128"),
        (mla.dense_mla_decode, MLA | dict(heads=48), "128 heads on gfx9"),
        (mla.dense_mla_decode, MLA | dict(scales="pow2_fp32"), "packed cache"),
        (mla.sparse_mla, MLA | dict(heads=8), "a multiple of 16 heads"),
        (mla.sparse_mla, MLA | dict(shared=0), "shared key"),
        (rope.rope_cache_write, MLA | dict(scales="pow2_fp32"), "packed cache"),
        (rope.rope_cache_write, MLA | dict(pairs=None), "not rotated"),
        (indexer.index_select, INDEX | dict(scales=None), "8-bit cache"),
        (kda.kda_prefill, KDA | dict(lower_bound=None), "bounded gate"),
        (kda.kda_prefill, KDA | dict(lower_bound=-6.0), "at least -5"),
        (moe.moe_experts, stacks() | dict(limit=10.0), "limits"),
        (moe.moe_experts, stacks(width=96), "multiples of 128"),
        (quantized.quantised_experts, stacks((64, 128)), "128 x 128"),
    ],
    ids=name_of,
)
def test_what_an_adapter_cannot_serve_goes_to_triton_with_the_reason(op, traits, reason):
    for kernels in (Kernels(CPU, "aiter"), Kernels(torch.device("cuda"))):
        backend, why = kernels.choose(op, dtype=BF16, **traits)
        assert backend == "triton" and why.startswith("not aiter: ") and reason in why
    with pytest.raises(BackendError, match=f"aiter cannot serve {op.name}.*{reason}"):
        Kernels(CPU, "auto", {op.name: "aiter"}).bind(op, dtype=BF16, **traits)


def test_auto_chooses_it_on_rocm():
    kernels = Kernels(torch.device("cuda"))
    assert kernels.choose(kda.kda_prefill, dtype=BF16, **KDA).backend == "aiter"
    assert kernels.choose(OPERATIONS["conv"]).backend == "triton"
    with pytest.raises(BackendError, match="conv has no backend 'aiter'"):
        Kernels(CPU, "auto", {"conv": "aiter"})


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
def test_the_head_counts_for_decode_are_those_of_its_tables(source, architecture):
    from disagg_kernels.mla.aiter_decode import HEADS

    assert set(HEADS[architecture]) == decode_head_counts(source, architecture)


def test_a_pool_past_its_offsets_is_read_by_triton(calls, monkeypatch):
    monkeypatch.setattr("disagg_kernels.mla.aiter_decode.MOST_POOL_BYTES", 1000)
    kernels = Kernels(CPU, "aiter")
    kernels.bind(mla.dense_mla_decode, dtype=BF16, **MLA)
    assert "4 GiB" in kernels.choose(mla.dense_mla_decode, dtype=BF16, **MLA).reason
    assert check_binding(*kernels.take_bindings(), CPU, 16, sizes=[3]).passed and not calls


@pytest.mark.parametrize("offsets", [None, [33, 0, 1], [70, 1, 0]])
def test_kda_against_the_token_by_token_recurrence(offsets):
    torch.manual_seed(0)
    problem = Problem(lambda *shape: torch.randn(shape).to(BF16), [70, 1, 9], 1, 128, -5.0)
    kernels = Kernels(CPU, "aiter")
    problem.check(kernels, offsets and problem.checkpoints(offsets, [4, 5, 6]))
    assert kernels.uses("aiter")
    for n, offset in enumerate(offsets or [0] * 3):
        if offset:
            assert_near(problem.states[4 + n], problem.expected(n, offset)[1], BF16)
        else:
            assert problem.states[4 + n].isnan().all()


def test_a_token_with_no_valid_row_gives_zeros():
    attend = Kernels(CPU, "aiter").bind(mla.sparse_mla, dtype=BF16, **MLA)
    cache, q = torch.randn(1, 16, 576).to(BF16), torch.randn(3, 16, 576).to(BF16)
    rows = torch.tensor([[-1] * 16 + [5], [-1] * 17, [5] * 17], dtype=torch.int32)
    out = attend(*q.split(512, 2), cache, Selection(rows, torch.tensor([17, 17, 0]).int()), 0.05)
    assert_near(out[0], cache[0, 5, :512].expand(16, -1), BF16)
    assert not out[1:].any()


def test_what_decodes_reads_nothing_from_the_device():
    """A meta tensor has no values to read. The kernels themselves are left out."""
    from disagg_kernels.mla import aiter_decode, aiter_sparse, triton_ragged
    from disagg_kernels.rope import aiter as aiter_rope

    meta, kernels = torch.device("meta"), Kernels(CPU, "aiter")
    sequences = sequences_of([Span(5, 1, [1], 0, decoding=True)], meta)
    cache, q = (torch.empty(n, 16, 576, dtype=BF16, device=meta) for n in (2, 1))
    angles, absorbed = torch.empty(1, 32, device=meta), q.split(512, 2)
    with (
        mock.patch.object(triton_ragged, "_list_rows", mock.MagicMock()),
        mock.patch.object(aiter_decode, "mla_decode_fwd") as decode,
        mock.patch.object(aiter_sparse, "unified_attention_sparse_mla") as sparse,
        mock.patch.object(aiter_rope, "fused_qk_rope_cat_and_cache_mla", return_value=[q]) as write,
    ):
        kernels.bind(mla.dense_mla_decode, dtype=BF16, **MLA)(*absorbed, cache, sequences, 1.0)
        selection = Selection(sequences.page_table, sequences.positions)
        kernels.bind(mla.sparse_mla, dtype=BF16, **MLA)(*absorbed, cache, selection, 1.0)
        kernels.bind(rope.rope_cache_write, dtype=BF16, **MLA)(
            q,
            *q[:, 0].split(512, 1),
            rope.Rotation(angles, angles, True),
            cache,
            sequences.cache_rows,
        )
    assert decode.called and sparse.called and write.called


WIDE = dict(
    hidden_size=128, moe_intermediate_size=128, num_hidden_layers=2, num_attention_heads=16,
    num_key_value_heads=16, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64,
    v_head_dim=128,
)  # fmt: skip
# Every expert is chosen, so that rounding cannot change the way taken.
ALL = dict(n_routed_experts=4, num_experts_per_tok=4, n_group=1, topk_group=1)
HYBRID = dict(
    ALL, num_hidden_layers=2, mlp_layer_types=["dense", "sparse"], indexer_types=["full"] * 2,
    layer_types=["linear_attention", "deepseek_sparse_attention"], index_head_dim=128,
    linear_attn_config=dict(num_heads=1, head_dim=128, gate_lower_bound=-5.0),
)  # fmt: skip
ODD_TOP_K = dict(index_topk=33, index_head_dim=128)  # the hot rows do not fill whole tiles
DENSE = FLASH | ROTATE | {"mla_decode_fwd", "fused_moe"}
SPARSE = ROTATE | {"unified_attention_sparse_mla", "fused_moe"}


@pytest.mark.parametrize(
    ("family", "overrides", "settings", "expected"),
    [
        ("deepseek_v3", WIDE | ALL, {}, DENSE),
        ("deepseek_v3", WIDE | ALL, dict(quantization="fp8"), DENSE),
        ("deepseek_v32", WIDE | ALL | dict(index_topk=32, index_head_dim=128), {}, SPARSE),
        ("deepseek_v32", WIDE | ALL | ODD_TOP_K, dict(host_cache_gib=1, max_seqs=3), SPARSE),
        ("glm5_next", HYBRID, dict(kv_cache_dtype="fp8"), SELECT | {"chunk_kimi_delta_attn"}),
        ("qwen3", dict(head_dim=64, num_hidden_layers=2), {}, FLASH),
    ],
    ids=["dense-mla", "fp8-weights", "sparse-mla", "host-cache", "kda-and-indexer", "gqa"],
)
def test_a_model_end_to_end(checkpoint, family, overrides, settings, expected, calls, caplog):
    """In bf16, it must be about as near to fp32 as the reference backend is."""
    folder, prompts = checkpoint(family, **overrides), [tiny_models.prompt(n) for n in (3, 27)]

    def error(backend):
        config = SMALL | settings | dict(kernels=backend, dtype="bfloat16", chunk_size=22)
        engine, _ = start_engine(EngineConfig(str(folder), **config), folder)
        poison(engine.runner.cache)
        calls.clear()
        outputs = run(engine, [request(prompt, 3, logprobs=20) for prompt in prompts], stagger=1)
        gaps = [
            torch.tensor(token.top_logprobs) - row[list(token.top_ids)]
            for prompt, output in zip(prompts, outputs, strict=True)
            for token, row in zip(
                output, tiny_models.logprobs(oracle, prompt, ids(output)), strict=True
            )
        ]
        return float(torch.cat(gaps).abs().mean())

    oracle = tiny_models.load(folder)
    usual = error("reference")
    with caplog.at_level(logging.INFO, "disagg"):
        ours = error("aiter")
    assert ours < 1.5 * usual
    assert calls == expected
    assert "kernels: aiter (asked for)" in caplog.text
    assert re.search(r"kernels: triton \(AITER has no adapter\): .*rms_norm", caplog.text)


def test_a_version_that_differs_stops_the_worker(checkpoint, monkeypatch):
    """As if it had begun to give its log-sum-exp in base 2."""
    import aiter

    def changed(**arguments):
        out, lse = flash(**arguments)
        return out, lse * 1.4427

    flash, folder = (
        aiter.flash_attn_varlen_func,
        checkpoint("qwen3", head_dim=64, num_hidden_layers=2),
    )
    monkeypatch.setattr(aiter, "flash_attn_varlen_func", changed)
    config = EngineConfig(str(folder), **SMALL, kernel={"gqa_prefill": "aiter"}, dtype="bfloat16")
    with pytest.raises(ConfigError, match="gqa_prefill on backend aiter differs"):
        start_engine(config, folder)
