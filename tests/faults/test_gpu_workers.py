"""Workers whose GPU memory a peer maps."""

import re

import psutil
import pytest
import torch

from tests.oracle.tiny_models import assert_completion_matches, load, prompt
from tests.support.engines import make_engine
from tests.support.service import serving, wait_for

pytestmark = [pytest.mark.faults, pytest.mark.gpu]


def test_cuda_ipc_with_expandable_segments(checkpoint):
    folder, settings = checkpoint("llama"), dict(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    with serving(folder, "--cache-tokens", 1024, **settings) as service:
        completion = service.client.generate(prompt(70), temperature=0, max_tokens=8, logprobs=10)
        metrics = service.get("metrics")[1]
    assert re.search(r'transport="cuda_ipc",worker="decode-0"} [1-9]', metrics)
    assert_completion_matches(load(folder), prompt(70), completion)


def test_a_mapped_pool_does_not_block_the_restart(checkpoint):
    """Two pools fit the GPU, and three do not."""
    folder, options = checkpoint("llama"), dict(temperature=0, max_tokens=8)
    page_bytes = make_engine(folder).runner.cache.layout.page_bytes
    tokens = 16 * int(0.34 * torch.cuda.get_device_properties().total_memory / page_bytes)
    with serving(folder, "--cache-tokens", tokens, "--page-size", 128) as service:
        before = service.client.generate(prompt(70), **options)
        assert re.search(
            r'transport="cuda_ipc",worker="decode-0"} [1-9]', service.get("metrics")[1]
        )
        psutil.Process(service.workers()["prefill-0"]["pid"]).kill()
        assert service.client.generate(prompt(70), **options).token_ids == before.token_ids
        wait_for(lambda: service.metric("disagg_worker_restarts_total") == 1)
        service.wait_until_idle()
        after = service.client.generate(prompt(70), **options)
        assert (after.token_ids, after.usage.transferred_tokens) == (before.token_ids, 70)
        assert "do not fit" not in service.output()
