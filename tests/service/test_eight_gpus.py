"""What one GPU cannot show: ranks and KV transfers between distinct GPUs (make test-8-gpus)."""

import pytest
import torch

from tests.support.service import disagg

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 8, reason="it needs eight GPUs"),
]

EIGHT_HEADS = dict(num_attention_heads=8, num_key_value_heads=8, max_position_embeddings=16384)
FLEETS = {
    "glm_moe_dsa": "--tensor-parallel 8",
    "glm5_next": "--tensor-parallel 2 --prefill-pipeline-parallel 2 --decode-data-parallel 2 "
    "--decode-expert-parallel",
}


@pytest.mark.parametrize("family", FLEETS)
def test_the_output_is_transformers(checkpoint, family):
    flags = *FLEETS[family].split(), "--chunk-size", 1100, "--cache-tokens", 4096
    result = disagg("verify", checkpoint(family, **EIGHT_HEADS), "--device", "cuda", *flags)
    print(result.stderr, result.stdout)
    assert result.returncode == 0 and "ok       against transformers" in result.stdout
    assert "collectives of" in result.stderr and "share a GPU" not in result.stderr
