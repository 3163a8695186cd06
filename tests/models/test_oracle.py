import numpy as np
import pytest

from disagg.verify import reference
from tests.oracle import quantized_models
from tests.oracle.tiny_models import FAMILIES, prompt


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_scored_in_pieces_keeps_its_history(checkpoint, family, monkeypatch):
    scored = [(prompt(70), np.arange(32).reshape(8, 4))]
    whole = reference.oracle_logprobs(checkpoint(family), scored, "cpu", "float32")
    monkeypatch.setattr(reference, "PIECE_TOKENS", 32)
    pieces = reference.oracle_logprobs(checkpoint(family), scored, "cpu", "float32")
    np.testing.assert_allclose(pieces, whole, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("glm5_next", "small-block"), ("kimi_linear", "mxfp4"), ("qwen3", "tensor")],
)
def test_a_quantized_checkpoint_is_scored_dequantized(checkpoint, tmp_path, family, scheme):
    scored = [(prompt(20), np.arange(32).reshape(8, 4))]
    folders = quantized_models.make(checkpoint(family), tmp_path, scheme)
    ours, expected = (reference.oracle_logprobs(x, scored, "cpu", "float32") for x in folders)
    np.testing.assert_allclose(ours, expected, atol=1e-4)
