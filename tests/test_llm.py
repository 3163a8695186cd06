"""`disagg.LLM`."""

import json
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

from disagg import LLM, SamplingParams
from disagg.common.errors import ConfigError
from disagg.gateway.chat import formats
from tests.gateway.test_openai import HELLO, TEMPLATE, TOOLS
from tests.oracle import tiny_models
from tests.oracle.tiny_models import prompt
from tests.support.engines import after_read, before_forward
from tests.support.tokenizer import END, with_end_token

SMALL = dict(device="cpu", block_size=16, cache_tokens=1024, max_num_seqs=2, max_model_len=500)
GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)

ALONE = """
import sys, disagg, psutil
assert not {"torch", "grpc", "pydantic"} & set(sys.modules)
llm = disagg.LLM(sys.argv[1], device="cpu", cache_tokens=256, swap_space=4)
print(len(llm.generate([1, 2], disagg.SamplingParams(ignore_eos=True))[0].outputs[0].token_ids))
assert "ray" not in sys.modules
assert not psutil.Process().children() and not psutil.Process().net_connections("all")
"""


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    markers, place = filter(None, formats.GLM.markers), tmp_path_factory.mktemp("model")
    return with_end_token(checkpoint, place, "kimi_linear", markers, TEMPLATE)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **SMALL) as llm:
        yield llm


def ids(outputs):
    return [reply.token_ids for output in outputs for reply in output.outputs]


def test_a_batch_agrees_with_transformers(llm, folder):
    prompts, oracle = [prompt(n) for n in (40, 1, 17, 3, 70, 9)], tiny_models.load(folder)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, prompt_logprobs=1)
    outputs = llm.generate(prompts, params, priority=[0, 2, -1, 0, 1, 0])
    assert [output.prompt_token_ids for output in outputs] == prompts
    for output in outputs:
        (reply,), start = output.outputs, len(output.prompt_token_ids) - 1
        tokens = output.prompt_token_ids + reply.token_ids
        with torch.inference_mode():
            expected = oracle(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
        assert reply.token_ids == expected[start:-1].argmax(-1).tolist()
        first, *positions = output.prompt_logprobs + reply.logprobs
        assert first is None and [next(iter(p)) for p in positions] == tokens[1:]
        for row, position in zip(expected, positions, strict=False):
            assert position[int(row.argmax())].rank == 1
            for token, entry in position.items():
                assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        total = expected[start:-1].max(-1).values.sum().item()
        assert reply.cumulative_logprob == pytest.approx(total, abs=1e-2)


def test_every_form_of_a_prompt(llm):
    tokens = list(b"Hello, and welcome")
    forms = ["Hello, and welcome", tokens, np.array(tokens), {"prompt_token_ids": tokens}]
    outputs = [llm.generate(form, GREEDY)[0] for form in forms] + llm.generate(forms, GREEDY)
    assert ids(outputs) == ids(outputs[:1]) * 8 and outputs[0].prompt == forms[0]
    assert [output.num_cached_tokens for output in outputs[:2]] == [0, 16]
    assert llm.generate([]) == llm.chat([]) == []


def test_sampling_parameters(llm):
    def reply(text="a", **params):
        return llm.generate(text, SamplingParams(**params))[0].outputs[0]

    assert reply(logit_bias={98: 99}, stop="bbb", min_tokens=4).text == "bb"
    assert reply(structured_outputs={"choice": ["yes"]}).token_ids == [*b"yes", END]
    for max_tokens in (None, 999):
        full = reply("a" * 470, max_tokens=max_tokens, ignore_eos=True)
        assert (len(full.token_ids), full.finish_reason) == (30, "length")
    thrice = SamplingParams(n=3, seed=1, ignore_eos=True)
    one, two = (ids([output]) for output in llm.generate(["a", "a"], thrice))
    assert one == two and len(set(map(tuple, one))) == 3


def test_a_chat_calls_a_tool(llm):
    choice, params = {"type": "function", "function": {"name": "b"}}, SamplingParams(max_tokens=99)
    for output in llm.chat([HELLO, HELLO], params, tools=TOOLS, tool_choice=choice):
        (call,) = output.outputs[0].tool_calls
        assert call.name == "b" and json.loads(call.arguments)["city"] in ("Oslo", "Rome")
    (output,) = llm.chat(HELLO, GREEDY, chat_template_kwargs={"enable_thinking": True})
    assert output.outputs[0].reasoning


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["a", ""], None, "prompt 1: prompt is empty"),
        (["a", "a" * 500], None, "prompt 1: .*max_model_len is 500"),
        ([[999]], None, "prompt 0: .*token 999"),
        ([{"image": 1}], None, "prompt 0: prompt must be"),
        ([b"a"], None, "prompt 0: cannot use a bytes"),
        ("a", SamplingParams(top_p=2), "top_p is 2"),
        ("a", SamplingParams(max_tokens=0), "max_tokens must be at least 1"),
        (["a", "b"], [GREEDY], "sampling_params has 1 entries for 2 prompts"),
    ],
)
def test_bad_input_is_named(llm, prompts, params, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, params)


def test_bad_settings_are_named(folder):
    with pytest.raises(TypeError, match="did you mean 'max_num_seqs'"):
        LLM(folder, max_num_seq=1)
    with pytest.raises(TypeError, match="no setting 'port'"):
        LLM(folder, port=1)
    with pytest.raises(ConfigError, match=r"one device: .*disagg serve"):
        LLM(folder, tensor_parallel_size=2)


def test_a_failure_or_ctrl_c_loses_nothing_else(folder):
    llm = LLM(folder, **SMALL)
    engine, expected = llm._batches._engine, ids(llm.generate(["a", "bc"], GREEDY))
    interrupted = []

    def interrupt(plan):
        if not interrupted:
            interrupted.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))

    def fail_three_tokens(plan, tokens):
        return [None if len(w.tokens) == 3 else t for w, t in zip(plan, tokens, strict=True)]

    before_forward(engine.runner, interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["x"] * 9, SamplingParams(max_tokens=None, ignore_eos=True))
    signal.signal(signal.SIGINT, handler)
    after_read(engine.runner, fail_three_tokens)
    one, failed, two = llm.generate(["a", "def", "bc"], GREEDY)
    assert ids([one, two]) == expected and not engine.scheduler.pages.in_use
    assert failed.outputs[0].finish_reason == "error" and "non-finite" in failed.outputs[0].error

    engine = weakref.ref(engine)
    llm.close()
    assert engine() is None
    with pytest.raises(ValueError, match="closed"):
        llm.generate("a")


def test_a_seed_repeats_a_run_and_drafts_respect_min_tokens(drafting):
    settings, runs = SMALL | dict(seed=3), []
    for drafts in (None, {"method": "mtp", "num_speculative_tokens": 3}):
        with LLM(drafting("deepseek_v3"), speculative_config=drafts, **settings) as llm:
            runs.append(ids(llm.generate([[1, 2]] * 2)))
            eager = dict(stop_token_ids=[7], logit_bias={7: 100, 8: 50})
            params = [SamplingParams(min_tokens=n, **eager) for n in range(7)]
            assert ids(llm.generate([[1, 2]] * 7, params)) == [[8] * n + [7] for n in range(7)]
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_it_needs_no_ray_no_port_and_no_early_import(checkpoint):
    command = [sys.executable, "-c", ALONE, checkpoint("llama")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout) == (0, "16\n"), result.stderr
    assert "--swap-space has no effect" in result.stderr
