"""Ranks that share one GPU, over real NCCL and in CUDA graphs, give what one rank gives."""

import pytest

from disagg.common.layout import Layout
from tests.oracle.tiny_models import prompt
from tests.support.rank_processes import logprobs_of

pytestmark = pytest.mark.gpu

# In bf16, one changed choice of expert or key moves all of a prompt's logits. Means need many.
PROMPTS = [prompt(length, seed=length + n) for n in range(6) for length in (131, 9, 47, 1, 60)]
CASES = [
    ("glm5_next", Layout(2)),
    ("glm5_next", Layout(data=2, expert=True)),
    ("glm5_next", Layout(pipeline=2)),
    ("glm_moe_dsa", Layout(4)),
    ("glm_moe_dsa", Layout(2, 2, expert=True)),
    ("glm_moe_dsa", Layout(2, pipeline=2)),
]


@pytest.mark.parametrize(("family", "layout"), CASES, ids=str)
def test_ranks_differ_from_one_by_no_more_than_its_bf16_error(checkpoint, family, layout):
    folder, settings = checkpoint(family), dict(device="cuda", dtype="bfloat16")
    exact, _ = logprobs_of(folder, PROMPTS)
    one, _ = logprobs_of(folder, PROMPTS, turns=layout.data, **settings)  # in the same batches
    several, facts = logprobs_of(folder, PROMPTS, layout, **settings)
    assert facts == dict(graphs=True, symmetric=layout.tensor > 1)
    own_error, difference = (one - exact).abs(), (several - one).abs()
    errors = difference, own_error, (several - exact).abs()
    print("apart {:.4f}; from fp32, one {:.4f}, several {:.4f}".format(*(e.mean() for e in errors)))
    assert difference.mean() <= own_error.mean()


@pytest.mark.parametrize(("family", "layout"), [*CASES[:2], CASES[4]], ids=str)
def test_in_fp32_they_agree(checkpoint, family, layout):
    folder = checkpoint(family)
    several, facts = logprobs_of(folder, PROMPTS, layout, device="cuda", dtype="float32")
    assert facts["graphs"] and (several - logprobs_of(folder, PROMPTS)[0]).abs().max() < 1e-3
