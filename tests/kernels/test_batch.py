import random

import numpy as np
import pytest
import torch

from disagg_kernels import backends
from disagg_kernels.attention import gqa_prefill
from disagg_kernels.backends import BackendError, Kernels
from disagg_kernels.batch import PADDING, Batch, Span
from disagg_kernels.fixed_batch import FixedBatch, FixedPageTable
from disagg_kernels.kda import kda_prefill

CPU = torch.device("cpu")
DECODE = [Span(17, 1, [5, 2], 3, decoding=True), PADDING]
PREFILL = [Span(0, 2, [7], 0), Span(15, 3, [1, 9], 1)]


def test_a_mixed_batch():
    batch = Batch.build(DECODE + PREFILL, 16, CPU)
    assert batch.positions.tolist() == [17, -1, 0, 1, 15, 16, 17]
    assert batch.cache_rows.tolist() == [33, -1, 112, 113, 31, 144, 145]
    assert (batch.decode.tokens, batch.prefill.tokens) == (slice(0, 2), slice(2, 7))
    assert batch.decode.slots.tolist() == [3, -1]
    assert batch.prefill.starts.tolist() == [0, 2, 5]
    assert batch.prefill.owners.tolist() == [0, 0, 1, 1, 1]
    assert batch.prefill.has_state.tolist() == [0, 1]


def test_batches_of_one_phase():
    decode, prefill = Batch.build(DECODE, 16, CPU), Batch.build(PREFILL, 16, CPU)
    assert (len(decode.decode), decode.prefill) == (2, None)
    assert (prefill.decode, prefill.prefill.tokens) == (None, slice(0, 5))


@pytest.mark.parametrize(
    ("spans", "complaint"),
    [
        (PREFILL + DECODE, "must come before"),
        ([Span(15, 2, [1], 0)], "1 pages cannot hold 17 tokens"),
        ([Span(0, 2, [1], 0, kept=1)], "kept"),
    ],
)
def test_impossible_batches(spans, complaint):
    with pytest.raises(ValueError, match=complaint):
        Batch.build(spans, 16, CPU)


def test_one_operation_can_have_its_own_backend():
    kernels = Kernels(CPU, "auto", {"conv": "triton"})
    choices = {name: kernels.choose(op) for name, op in backends.OPERATIONS.items()}
    assert [name for name, choice in choices.items() if choice.backend == "triton"] == ["conv"]


def test_the_fastest_backend_that_can_serve_a_layer_is_chosen(monkeypatch):
    monkeypatch.setattr(backends, "obstacle", lambda backend, device: None)

    def chosen(dim):
        kernels = Kernels(torch.device("cuda"))
        return (
            kernels.choose(kda_prefill, dtype=torch.bfloat16, head_dim=dim, lower_bound=-5.0),
            kernels.choose(gqa_prefill, dtype=torch.bfloat16, key_dim=dim, value_dim=dim),
        )

    assert [choice.backend for choice in chosen(128)] == ["hopper", "hopper"]
    assert [choice.backend for choice in chosen(64)] == ["triton", "cudnn"]
    assert [choice.backend for choice in chosen(96)] == ["triton", "triton"]
    assert chosen(96)[0].reason == "not hopper: it needs bfloat16 and heads of 128"


def test_a_layer_keeps_its_backend_when_a_later_one_gets_another(monkeypatch):
    monkeypatch.setattr(backends, "obstacle", lambda backend, device: None)
    kernels = Kernels(torch.device("cuda"))
    first, second = (
        kernels.bind(kda_prefill, dtype=torch.bfloat16, head_dim=dim, lower_bound=-5.0)
        for dim in (128, 96)
    )
    assert first.args[0].__module__.endswith("hopper") and "triton" in second.args[0].__module__
    assert kernels.uses("hopper") and kernels.uses("triton")


def test_the_quantized_operations_keep_their_released_names():
    overrides = dict(quantised_linear="reference", quantised_experts="reference")
    kernels = Kernels(CPU, "triton", overrides)
    assert {kernels.choose(backends.OPERATIONS[name]).backend for name in overrides} == {
        "reference"
    }


def test_a_backend_that_cannot_serve_is_an_error(monkeypatch):
    with pytest.raises(BackendError, match="unknown kernel operation 'kda'"):
        Kernels(CPU, "auto", {"kda": "triton"})
    with pytest.raises(BackendError, match="conv has no backend 'magic'"):
        Kernels(CPU, "magic").bind(backends.OPERATIONS["conv"])
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(BackendError, match="triton cannot serve conv on cpu: it needs a GPU"):
        Kernels(CPU, "triton").bind(backends.OPERATIONS["conv"])


def fill(fixed, tokens, spans):
    cached, _, lists, slots, *_ = zip(*spans, strict=True)
    fixed.fill(tokens, slots, cached, lists)
    fixed.gather_pages()


def test_a_fixed_batch_is_refilled_in_place(device):
    fixed = FixedBatch(FixedPageTable(4, 9, device), 4, 16)
    held = fixed.batch.decode
    for spans in (
        [Span(40, 1, [7, 2, 5], 3, True), Span(0, 1, [1], 0, True), Span(16, 1, [4, 6], 1, True)],
        [Span(17, 1, [4, 6], 1, True)],
    ):
        fill(fixed, np.arange(5, 5 + len(spans)), spans)
        fresh = Batch.build(spans + [PADDING] * (4 - len(spans)), 16, device).decode
        for name in ("starts", "slots", "has_state", "kept", "owners", "positions", "cache_rows"):
            assert torch.equal(getattr(held, name), getattr(fresh, name))
        assert torch.equal(held.page_table[:, : fresh.page_table.shape[1]], fresh.page_table)
        assert fixed.tokens.tolist() == [5, 6, 7][: len(spans)] + [0] * (4 - len(spans))


def test_the_page_table_follows_lists_that_grow_move_and_are_replaced(device):
    rng, table, lists = random.Random(0), FixedPageTable(5, 60, device), [[1] for _ in range(5)]
    batches = {size: FixedBatch(table, size, 16) for size in (2, 4, 5)}  # which share the table
    for _ in range(50):
        rng.choice(lists).append(rng.randrange(1, 99))
        if rng.random() < 0.3:
            lists[rng.randrange(5)] = [rng.randrange(1, 99) for _ in range(rng.randrange(1, 9))]
        size = rng.choice(list(batches))
        spans = [Span(0, 1, lists[slot], slot, True) for slot in rng.sample(range(5), size)]
        fill(batches[size], np.zeros(size), spans)
        expected = [(span.pages + [0] * 60)[:60] for span in spans]
        assert batches[size].batch.decode.page_table.tolist() == expected


def test_spans_that_go_on_from_the_kept_tokens_are_those_that_the_host_would_build(device):
    spans = [Span(13, 3, [5, 2], 1, True, kept=2), Span(40, 3, [7, 1, 4], 0, True, kept=1)]
    fixed = FixedBatch(FixedPageTable(3, 3, device), 3, 16, length=3, kept=0)
    fill(fixed, np.arange(6), spans)
    fixed.batch.decode.kept[:2] = torch.tensor([span.kept for span in spans])
    later = [span._replace(cached=span.cached + span.kept) for span in spans] + [PADDING]
    expected = Batch.build([span._replace(length=2, kept=0) for span in later], 16, device).decode
    derived = fixed.batch.decode.after_kept(2, read=True).decode
    assert derived.positions.tolist() == [15, 16, 41, 42, -1, -1]
    for name, value in vars(expected).items():
        ours = getattr(derived, name)
        assert (
            ours.equal(value) and ours.dtype == value.dtype
            if torch.is_tensor(value)
            else ours == value
        )
