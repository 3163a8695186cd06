"""Output processing, for event sequences that a live worker gives only by chance."""

import time

import pytest
import tokenizers

from disagg.common.metrics import GatewayMetrics
from disagg.gateway.chat.formats import QWEN3
from disagg.gateway.chat.reply_parser import ParserOptions, ReplyParser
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


def parsed_reply(folder, parts, finish, stop=(), **options):
    """The response to a reply in Qwen3's format. Strings are spelled; lists are token ids."""
    file = write_tokenizer(folder) / "tokenizer.json"
    with_markers = tokenizers.Tokenizer.from_file(str(file))
    with_markers.add_special_tokens(["</think>", "<tool_call>", "</tool_call>", "<|pad|>"])
    with_markers.save(str(file))
    tokenizer, request = Tokenizer(file), GenerateRequest(stopping=Stopping(stop=stop))
    parser = ReplyParser(QWEN3, ParserOptions({"f": {}}, **options), tokenizer.control)
    job, metrics = Job(tokens=b"!", prompt_length=1), GatewayMetrics()
    completion = Completion(request, job, tokenizer, metrics, time.perf_counter(), 0.0, parser)
    tokens = [t for part in parts for t in (part.encode() if isinstance(part, str) else part)]
    return completion.accept(DecodeEvent(token_ids=tokens, finish=finish))


THOUGHT, OPEN, CLOSE, PAD = [256], [257], [258], [259]
HEAD = '{"name": "f", "arguments": {"x": "'


def test_only_its_token_is_a_marker_and_an_argument_keeps_special_tokens(tmp_path):
    spelled = f'<tool_call>{HEAD}"}}}}</tool_call>'
    parts = ["a</think>b", THOUGHT, spelled, PAD, OPEN, HEAD, PAD, '"}}', CLOSE]
    response = parsed_reply(tmp_path, parts, FINISH_REASON_STOP, start="reasoning")
    assert (response.reasoning, response.text) == ("a</think>b", spelled)
    assert [call.arguments for call in response.tool_calls] == ['{"x": "<|pad|>"}']


@pytest.mark.parametrize(
    ("parts", "finish", "count"),
    [
        (["京", THOUGHT, "京"], FINISH_REASON_STOP, 4),
        (["Hm", OPEN, HEAD, '"}}', CLOSE], FINISH_REASON_STOP, 2),
        (["Hm", OPEN, HEAD], FINISH_REASON_LENGTH, 3 + len(HEAD)),
    ],
)
def test_reasoning_tokens_are_counted(tmp_path, parts, finish, count):
    for start, expected in (("reasoning", count), ("reply", 0)):
        response = parsed_reply(tmp_path, parts, finish, start=start)
        assert response.finish.usage.reasoning_tokens == expected


def test_the_finish_names_the_stop_string(tmp_path):
    response = parsed_reply(tmp_path, ["a;b"], FINISH_REASON_LENGTH, stop=[".", ";"])
    assert (response.text, response.finish.stop_string) == ("a", ";")
    assert response.finish.reason == FINISH_REASON_STOP
