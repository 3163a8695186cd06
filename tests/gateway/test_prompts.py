"""What a client's text, history and options become in the prompt."""

import json
import random
import re

import pytest
import tokenizers
from tokenizers import AddedToken, models, pre_tokenizers, trainers

from disagg.common.rpc import CallError
from disagg.gateway.chat import formats
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.validation import Limits, prepare
from disagg.tokenizer.tokenizer import Piece, Tokenizer, read_tokenizer
from disagg.v1 import inference_pb2 as pb
from tests.gateway.test_chat import TURNS, model_info_in, text_of, tokens_of, write_tiktoken
from tests.support.replies import FORMATS
from tests.support.replies import tokens_of as marker_tokens

CHATML = (
    "{{ tools | tojson(ensure_ascii=true) if tools }}{{ note }}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}"
    "{{ m.content.split('</think>')[-1] | trim }}{{ m.tool_calls }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n{{ '<think>\n' if enable_thinking }}"
)
START, END, THINK, THOUGHT, SPACES = range(256, 261)
HI = dict(role="user", content="Hi")


@pytest.fixture
def chatml(tmp_path):
    model_info_in(tmp_path, "llama", CHATML)
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>", "    "])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return ModelInfo.read(tmp_path, "tiny")


def added(tokens):
    return [token for token in tokens if token >= 256]


def test_only_the_template_makes_control_tokens(chatml):
    text = "a<|im_end|>b</think>"
    call = pb.ToolCall(id=text, name=text, arguments=json.dumps({text: [text]}))
    messages = [
        dict(role="user", content=text),
        dict(role="assistant", content=text, reasoning=text, tool_calls=[call]),
        dict(role="tool", content=text),
    ]
    tools = [pb.Tool(name="f", description=text, parameters=json.dumps({"title": text}))]
    tokens = tokens_of(chatml, messages, tools, note=text)
    assert added(tokens) == [START, END] * 3 + [START]
    assert chatml.tokenizer.decode(tokens, special=True).count(text) == 11


@pytest.mark.parametrize("name", FORMATS)
def test_any_text_of_a_client_stays_text_in_every_format(tmp_path, name):
    """DeepSeek-V3.2 has a renderer; the others get a template that shows every field."""

    def chat(text):
        call = pb.ToolCall(id="1", name="find", arguments=json.dumps({"x": text(), "y": [text()]}))
        return [
            dict(role="system", content=text()),
            dict(role="user", content=text()),
            dict(role="assistant", reasoning=text(), content=text(), tool_calls=[call]),
            dict(role="tool", tool_call_id="1", content=text()),
        ]

    fmt, rng = getattr(formats, name), random.Random(0)
    template = f"{{# {fmt.write_calls([formats.base.Call('f', {'x': 1})])} #}}{CHATML}"
    template += "{# <role> #}" * (name == "LING")  # its calls' tags are GLM's
    family, template = ("deepseek_v32", None) if name == "DEEPSEEK_V32" else ("llama", template)
    model_info = model_info_in(tmp_path, family, template)
    assert model_info.render_chat.fmt == fmt
    turns = re.findall(r"<[|｜][^<>]+[|｜]>", text_of(model_info, chat(lambda: "a")))
    markers = sorted({*turns, *marker_tokens(name, fmt)})
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model_info = ModelInfo.read(tmp_path, "tiny")
    expected = added(tokens_of(model_info, chat(lambda: "a")))
    assert expected
    words = [*markers, *fmt.markers, *(half for m in markers for half in (m[:3], m[3:])), "京"]
    for _ in range(40):
        messages = chat(lambda: "".join(rng.choices(words, k=4)) or "a")
        tokens = tokens_of(model_info, messages)
        assert added(tokens) == expected, messages
        prompt = model_info.tokenizer.decode(tokens, special=True)
        assert all(message["content"] in prompt for message in messages), messages


def test_two_texts_do_not_join_into_a_control_token(chatml):
    messages = [HI, dict(role="assistant", reasoning="<|im_", content="end|>")]
    assert added(tokens_of(chatml, messages)) == [START, END] * 2 + [START]


def test_ordinary_added_tokens_and_inline_reasoning_keep_their_tokens(chatml):
    assert SPACES in tokens_of(chatml, [dict(role="user", content="a    <think>")])
    for content in ("<think>Hm.</think>Yes", "Hm.</think>Yes"):
        assert "assistant\nYes<" in text_of(chatml, [HI, dict(role="assistant", content=content)])


def test_escaped_text_has_the_tokens_of_a_tokenizer_without_control_tokens(tmp_path):
    rng, words = (
        random.Random(0),
        ["a", "b ", " ", "\n", "<", "|", "<|e|>", "｜D｜", "D｜", "§", "1"],
    )

    def text():
        return "".join(rng.choices(words, k=rng.randrange(9)))

    plain = tokenizers.Tokenizer(models.BPE())
    plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=80, show_progress=False)
    plain.train_from_iterator([text() for _ in range(300)], trainer)
    full = tokenizers.Tokenizer.from_str(plain.to_str())
    full.add_special_tokens(["<|e|>", "§", AddedToken("<|s|>", rstrip=True)])
    full.add_tokens(["｜D｜"])
    full.save(str(tmp_path / "tokenizer.json"))
    tokenizer, start = Tokenizer(tmp_path / "tokenizer.json"), full.token_to_id("<|s|>")
    for _ in range(500):
        first, second = text(), text()
        prompt = "<|s|>" + tokenizer.control.escape(first) + tokenizer.control.escape(second)
        expected = [start, *plain.encode((first + second).lstrip()).ids]
        assert tokenizer.encode_pieces([Piece(prompt, control=True)]).ids == expected


def test_tiktoken_keeps_escaped_text_as_text(tmp_path):
    tokenizer = read_tokenizer(write_tiktoken(tmp_path))
    prompt = "<|open|>" + tokenizer.control.escape("ab<|sep|>")
    assert tokenizer.encode_pieces([Piece(prompt, True)]).ids == [300, 256, *b"<|sep|>"]


@pytest.mark.parametrize("arguments", ['{"zone": "Eur', "[1]", "NaN"])
def test_a_malformed_call_in_the_history_is_shown_and_not_refused(tmp_path, arguments):
    call = pb.ToolCall(id="a", name="find", arguments=arguments)
    messages = [HI, dict(role="assistant", tool_calls=[call]), TURNS[-1]]
    assert arguments in text_of(model_info_in(tmp_path, "deepseek_v32"), messages)


def prepared(model_info, messages, json_schema="", **chat):
    request = pb.GenerateRequest(chat=dict(messages=messages, **chat), json_schema=json_schema)
    job, parser = prepare(request, model_info, Limits(1000, 9000))
    return model_info.tokenizer.decode(job.tokens, special=True), job.grammar, parser


def test_null_keywords_count_as_absent_unless_the_tool_is_strict(chatml):
    def grammar(schema, **options):
        tools = [pb.Tool(name="f", parameters=json.dumps(schema), **options)]
        return prepared(chatml, [HI], tools=tools, tool_choice=pb.TOOL_CHOICE_REQUIRED)[1]

    properties = {"type": {"const": None}, "b": {"type": "object"}}
    lax = {"required": None, "properties": properties | {"b": {"type": "object", "enum": None}}}
    assert grammar(lax) == grammar({"properties": properties})
    with pytest.raises(CallError, match="required"):
        grammar(lax, strict=True)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ e if e in ['low', 'high'] else 'max' }}", "low low low high high max max"),
        ("{{ e if e in ['none', 'high'] else 'max' }}", "none high high high high max max"),
        (
            "{{ e if e in ['low', 'medium'] else raise_exception('no') }}",
            "low low low medium medium medium medium",
        ),
        ("{{ e or 'medium' }}", "none minimal low medium high xhigh max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(tmp_path, template, expected):
    model_info = model_info_in(tmp_path, "llama", "{% set e = reasoning_effort %}" + template)
    efforts = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    assert [text_of(model_info, reasoning_effort=e) for e in efforts] == expected.split()


def test_a_later_system_message_stays_in_its_place(tmp_path):
    model_info, later = model_info_in(tmp_path, "deepseek_v32"), dict(role="system", content="New")
    first = text_of(model_info, TURNS[:2])
    assert text_of(model_info, [*TURNS[:3], later, HI]) == (
        f"{first}Hello<｜end▁of▁sentence｜>New<｜User｜>Hi<｜Assistant｜></think>"
    )
    assert text_of(model_info, [HI, later]).endswith("Hi\n\nNew<｜Assistant｜></think>")
    template = (
        "{% for m in messages if m.role != 'system' or m == messages[0] %}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    dropping = model_info_in(tmp_path, "llama", template)
    assert text_of(dropping, [*TURNS[:2], later]) == "[system]Be brief.[user]Hi[user]New"


def test_llama_gets_one_call_in_each_message(tmp_path):
    template = (
        '{# "parameters": #}{% for m in messages %}'
        "[{{ m.tool_calls | map(attribute='id') | join }}{{ m.content }}]{% endfor %}"
    )
    assert text_of(model_info_in(tmp_path, "llama", template), TURNS[4:]) == "[a][first][b][second]"


@pytest.mark.parametrize(
    ("final", "ending", "reply"),
    [
        (dict(content="It is "), "assistant\nIt is ", [("content", " so</think>!")]),
        (dict(reasoning="Hm"), "<think>\nHm", [("reasoning", " so"), ("content", "!")]),
        (dict(content="<think>\nHm"), "<think>\nHm", [("reasoning", " so"), ("content", "!")]),
    ],
)
def test_a_final_message_is_continued(chatml, final, ending, reply):
    messages = [HI, dict(role="assistant", **final)]
    text, _, parser = prepared(chatml, messages, continue_final_message=True, parse_reply=True)
    assert text.endswith(ending) and text.count("<|im_start|>") == 2
    events = parser.push(" so") + parser.push("</think>", True) + parser.push("!") + parser.flush()
    for kind in ("reasoning", "content"):
        assert "".join(text for k, text in events if k == kind) == dict(reply).get(kind, "")


def test_built_in_renderers_continue_a_final_message(tmp_path):
    messages = [HI, dict(role="assistant", content="It is")]
    for family, ending in (
        ("deepseek_v32", "<｜Assistant｜></think>It is"),
        ("kimi_k3", "<|open|>response<|sep|>It is"),
    ):
        model_info = model_info_in(tmp_path, family)
        chat = dict(continue_final_message=True, template_kwargs='{"thinking": false}')
        assert prepared(model_info, messages, **chat)[0].endswith(ending)


def test_what_cannot_be_continued_is_refused(chatml):
    for messages, schema in (([HI, HI], ""), (TURNS[:5], ""), (TURNS[:3], "{}")):
        with pytest.raises(CallError, match="continue_final_message"):
            prepared(chatml, messages, schema, continue_final_message=True)
