import numpy as np
import pytest

from disagg.cli import oracle
from tests.oracle.tiny_models import FAMILIES, prompt


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_scored_in_pieces_keeps_its_history(checkpoint, family, monkeypatch):
    scored = [(prompt(70), np.arange(32).reshape(8, 4))]
    whole = oracle.oracle_logprobs(checkpoint(family), scored, "cpu", "float32")
    monkeypatch.setattr(oracle, "PIECE_TOKENS", 32)
    pieces = oracle.oracle_logprobs(checkpoint(family), scored, "cpu", "float32")
    np.testing.assert_allclose(pieces, whole, atol=1e-3)
