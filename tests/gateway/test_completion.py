"""Output processing, for event sequences that a live worker gives only by chance."""

import time

import pytest

from disagg.common.metrics import GatewayMetrics
from disagg.gateway.completion import Completion
from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    GenerateRequest,
    Stopping,
    TokenLogprobs,
)
from disagg.v1.worker_pb2 import DecodeEvent, Job
from tests.support.tokenizer import write_tokenizer


@pytest.fixture
def completion(tmp_path):
    """After the prompt "!", which is also its stop token."""
    tokenizer = Tokenizer(write_tokenizer(tmp_path) / "tokenizer.json")
    job = Job(tokens=b"!", prompt_length=1, max_tokens=4, stop_tokens=b"!")
    request = GenerateRequest(stopping=Stopping(stop=["."]))
    return Completion(request, job, tokenizer, GatewayMetrics(), time.perf_counter(), 0.0)


def test_nothing_that_follows_a_stop_string_in_one_message_is_sent(completion):
    logprobs = [TokenLogprobs(logprob=-n) for n in range(4)]
    response = completion.accept(DecodeEvent(token_ids=b"a.bc", logprobs=logprobs))
    assert (response.text, bytes(response.token_ids)) == ("a", b"a.")
    assert list(response.logprobs) == logprobs[:2]
    assert response.finish.usage.completion_tokens == 2


@pytest.mark.parametrize(
    ("said", "due"),
    [(b"", None), (b"ab", None), (b"a!", FINISH_REASON_STOP), (b"abcd", FINISH_REASON_LENGTH)],
)
def test_a_request_whose_worker_died_after_its_last_token_is_over(completion, said, due):
    completion.accept(DecodeEvent(token_ids=said))
    assert completion.due_finish() == due
