"""Emulated CUDA graphs on every kind of layout give transformers' output."""

import asyncio

import pytest

from disagg.engine.runner.cuda_graphs import DecodeGraphs
from disagg.engine.runner.piecewise_graphs import PiecewiseGraphs
from disagg.engine.runner.prompt_graphs import PromptGraphs
from disagg.models.layers import token_split
from tests.kv_transfer.test_layouts import D2E, D2P2, D2T2, P2, T2, T2P2, cases, check, layouts
from tests.oracle import kimi_k3, tiny_models
from tests.oracle.tiny_models import prompt
from tests.support.fleet import local_fleet, on_a_loop
from tests.support.graphs import emulate_graphs

CASES = [
    ("kimi_linear", P2, D2E, 0),
    ("glm5_next", D2T2, P2, 2),
    ("glm_moe_dsa", D2P2, T2, 2),
    ("glm5_next", T2P2, D2T2, 0),
    ("kimi_k3", P2, P2, 0),
    ("llama", T2, T2, 0),
]


@pytest.fixture
def replayed(monkeypatch):
    """The graphs that have run a step."""
    emulate_graphs(monkeypatch)
    monkeypatch.setattr(token_split, "LEAST_TOKENS", 20)
    seen = set()
    for kind, name in ((PiecewiseGraphs, "run"), (PromptGraphs, "run"), (DecodeGraphs, "fill")):

        def noted(graphs, *rest, own=getattr(kind, name)):  # noqa: B008
            seen.add(graphs)
            return own(graphs, *rest)

        monkeypatch.setattr(kind, name, noted)
    return seen


@pytest.mark.parametrize(("family", "prefill", "decode", "drafts"), cases(CASES, CASES[:1]))
@on_a_loop
async def test_the_output_is_transformers(
    checkpoint, drafting, tmp_path, replayed, family, prefill, decode, drafts
):
    if family == "kimi_k3":
        model = kimi_k3.load(folder := kimi_k3.make(tmp_path))
    else:
        folder = drafting(family) if drafts else checkpoint(family)
        model = tiny_models.load(folder / "plain" if drafts else folder)
    settings = layouts(prefill, decode) | dict(chunk_size=24, max_seqs=3, speculative_tokens=drafts)
    async with local_fleet(folder, **settings) as fleet:
        await check(fleet, prompt(35), model)  # any other group is idle
        await check(fleet, prompt(11, seed=1), model)
        prompts = [prompt(length, seed=length) for length in (19, 3, 41, 1)]
        await asyncio.gather(*(check(fleet, tokens, model, max_tokens=9) for tokens in prompts))
        passes = {
            role: [w.rank.engine.runner.forward_pass for w in (worker, *fleet.ranks[role])]
            for role, worker in fleet.workers.items()
        }
    assert {each._piecewise for each in passes["prefill"]} <= replayed
    assert family != "llama" or {each._prompts for each in passes["prefill"]} <= replayed
    assert {each._graphs[drafts] for each in passes["decode"]} <= replayed
