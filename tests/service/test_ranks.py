"""--tensor-parallel from end to end."""

import re

import pytest

from tests.oracle import kimi_k3, quantized_models, tiny_models
from tests.oracle.tiny_models import assert_completion_matches, prompt
from tests.support.fleet import GREEDY, local_fleet, on_a_loop
from tests.support.service import disagg, serving

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("prefill", "decode"), [(2, 2), (1, 2), (2, 1)])
def test_against_transformers(checkpoint, device, prefill, decode):
    folder, tokens = checkpoint("glm5_next"), prompt(131)
    flags = "--tensor-parallel", prefill, "--decode-tensor-parallel", decode, "--chunk-size", 40
    with serving(folder, *flags, "--device", device.type, "--cache-tokens", 1024) as service:
        completion = service.client.generate(tokens, temperature=0, max_tokens=10, logprobs=10)
        mapped = "cuda_ipc" if device.type == "cuda" else "shm"
        moved = re.search(
            rf'transport="{mapped}",worker="decode-0"}} (\S+)', service.get("metrics")[1]
        )
        ranks = [1 + len(worker["follower_pids"]) for worker in service.workers().values()]
    assert ranks == [prefill, decode] and completion.usage.transferred_tokens == len(tokens)
    assert float(moved[1]) > 0
    assert_completion_matches(tiny_models.load(folder), tokens, completion)


def test_a_size_that_does_not_divide_is_one_line(checkpoint):
    flags = "--tensor-parallel", 3, "--prefill", 0, "--grpc-port", 0, "--http-port", 0
    result = disagg("serve", checkpoint("llama"), *flags)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "--tensor-parallel 3 does not divide the 4 attention heads" in result.stderr


@on_a_loop
async def test_kimi_k3_with_mxfp4_experts(tmp_path):
    folder, twin = quantized_models.make(kimi_k3.make(tmp_path / "k3"), tmp_path, "mxfp4")
    async with local_fleet(folder, tensor_parallel=2) as fleet:
        completion = await fleet.client.generate(prompt(70), **GREEDY)
    assert_completion_matches(kimi_k3.load(twin), prompt(70), completion)


def test_verify_with_ranks_quantized_weights_and_a_packed_cache(checkpoint):
    flags = "--tensor-parallel", 2, "--quantization", "fp8", "--kv-cache-dtype", "fp8_ds_mla"
    result = disagg("verify", checkpoint("glm5_next"), *flags, "--device", "cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ok       against the colocated run" in result.stdout


def test_verify_takes_a_layout_for_each_role(checkpoint):
    flags = "--prefill-pipeline-parallel", 2, "--decode-data-parallel", 2, "--expert-parallel"
    result = disagg("verify", checkpoint("deepseek_v32"), *flags, "--device", "cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "data-parallel collectives of 2 ranks are right" in result.stderr
    assert "ok       against the colocated run" in result.stdout
    assert "ok       against transformers" in result.stdout
