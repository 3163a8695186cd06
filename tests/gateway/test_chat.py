"""Chat templates, the built-in chat renderers, and Kimi's tiktoken tokenizer."""

import base64
import json

import pytest
from llguidance import LLMatcher
from transformers import PreTrainedTokenizerFast

from disagg.common.errors import ModelError
from disagg.common.rpc import CallError
from disagg.gateway.chat import formats
from disagg.gateway.model_info import ModelInfo, pack_model_files
from disagg.gateway.validation import Limits, make_job
from disagg.tokenizer.tokenizer import Piece, read_tokenizer
from disagg.v1 import inference_pb2 as pb
from disagg.worker.grammars import Grammars
from tests.support.tokenizer import write_tokenizer

FUNCTION = {"name": "find", "description": "<é>", "parameters": {"type": "object"}}
TOOLS = [pb.Tool(**FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"])})]
CALLS = [
    pb.ToolCall(id="a", name="find", arguments='{"city":"Köln"}'),
    pb.ToolCall(id="b", name="find", arguments='{"n":[1,2]}'),
]
TURNS = [
    dict(role="developer", content="Be brief."),
    dict(role="user", content="Hi"),
    dict(role="assistant", content="Hello", reasoning="old"),
    dict(role="user", content="Where?"),
    dict(role="assistant", reasoning="new", tool_calls=CALLS),
    dict(role="tool", content="second", tool_call_id="b"),
    dict(role="tool", content="first", tool_call_id="a"),
]
K3_TOKENS = "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"


def model_info_in(folder, family, template=None, **settings):
    """Writes a model's files, and loads them as a sidecar does."""
    (folder / "config.json").write_text(json.dumps({"model_type": family, "eos_token_id": 303}))
    if not (folder / "tiktoken.model").exists():
        write_tokenizer(folder)
        settings = {"chat_template": template} | settings
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return ModelInfo.unpack(pack_model_files(folder, "tiny"))


def tokens_of(model_info, messages=TURNS, tools=(), **variables):
    chat = pb.Chat(messages=messages, tools=tools, template_kwargs=json.dumps(variables))
    return list(make_job(pb.GenerateRequest(chat=chat), model_info, Limits(1000, 9000)).tokens)


def text_of(model_info, *arguments, **variables):
    return model_info.tokenizer.decode(tokens_of(model_info, *arguments, **variables), special=True)


def write_tiktoken(folder):
    merges = [b"ab", b"Ab", b"bA", b"12", b"123", b"1234", b" a", b"a\xe4", b"'s", b"b's"]
    tokens = [bytes([n]) for n in range(256)] + merges
    tokens += [b"\xff%d" % n for n in range(300 - len(tokens))]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {n: {"content": text, "special": n == 303} for n, text in enumerate(K3_TOKENS, 300)}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    return folder


def test_a_template_renders_as_it_does_in_transformers(tmp_path):
    template = """{{ bos_token }}{{ mood }}
    {% for tool in tools or [] %}
        {{ tool | tojson }}{{ tool.function | tojson(indent=1) }}
    {% endfor %}
    {% for m in messages %}
        {% if m.content == 'Hi' %}{% continue %}{% endif %}
        {% generation %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}{% endgeneration %}
        {% for call in m.tool_calls %}
            {% for k, v in call.function.arguments.items() %}{{ k }}={{ v | tojson }}{% endfor %}
        {% endfor %}
    {% endfor %}
    {% if add_generation_prompt and not enable_thinking %}go{% endif %}
    """
    model_info = model_info_in(tmp_path, "llama", template, bos_token={"content": "^"})
    calls = [{"function": {"name": "find", "arguments": json.loads(c.arguments)}} for c in CALLS]
    messages = [
        dict(role="system", content="Be brief."),
        *TURNS[1:2],
        dict(role="assistant", content="Hello", reasoning_content="old"),
        *TURNS[3:4],
        dict(role="assistant", content="", reasoning_content="new", tool_calls=calls),
        *TURNS[:4:-1],
    ]
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"), bos_token="^")
    variables = dict(mood="calm", enable_thinking=False)
    tools = [{"type": "function", "function": FUNCTION}]
    expected = theirs.apply_chat_template(
        messages, tools, None, template, add_generation_prompt=True, tokenize=False, **variables
    )
    assert text_of(model_info, TURNS, TOOLS, **variables) == expected


def test_a_template_with_no_place_for_tools_is_given_them_as_text(tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    text = text_of(model_info_in(tmp_path, "llama", template), TURNS, TOOLS)
    assert text.startswith("[system]Be brief.\n\n## Tools")
    assert json.dumps(FUNCTION, ensure_ascii=False) in text
    assert '[assistant]<tool_call>\n{"name": "find", "arguments": {"city": "Köln"}}\n</' in text
    assert "[user]<tool_response>\nfirst\n</tool_response>\n<tool_response>\nsecond" in text


def test_kimi_k2_is_known_by_its_template_and_gets_the_ids_it_expects(tmp_path):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}<|tool_call_begin|>"
        "{{ c.id + c.function.arguments }}{% endfor %}{{ m.tool_call_id }}{% endfor %}"
    )
    model_info = model_info_in(tmp_path, "deepseek_v3", template)
    assert model_info.render_chat.fmt is formats.KIMI_K2
    assert text_of(model_info) == (
        '<|tool_call_begin|>functions.find:0{"city":"Köln"}'
        '<|tool_call_begin|>functions.find:1{"n":[1,2]}functions.find:0functions.find:1'
    )


def test_a_named_template_is_for_tools_and_a_file_overrides_all(tmp_path):
    named = [dict(name="default", template="plain"), dict(name="tool_use", template="{{ tools }}")]
    model_info = model_info_in(tmp_path, "deepseek_v32", named)
    assert text_of(model_info) == "plain" and "find" in text_of(model_info, TURNS, TOOLS)
    (tmp_path / "mine").write_text("mine")
    assert (
        text_of(ModelInfo.unpack(pack_model_files(tmp_path, "tiny", str(tmp_path / "mine"))))
        == "mine"
    )


def test_deepseek_v32_keeps_only_the_reasoning_of_this_turn(tmp_path):
    model_info = model_info_in(tmp_path, "deepseek_v32")
    start = "<｜begin▁of▁sentence｜>Be brief."
    assert text_of(model_info, TURNS[:2]) == start + "<｜User｜>Hi<｜Assistant｜></think>"
    assert text_of(model_info, enable_thinking=True) == (
        f"{start}<｜User｜>Hi<｜Assistant｜></think>Hello<｜end▁of▁sentence｜>"
        "<｜User｜>Where?<｜Assistant｜><think>new</think>\n\n<｜DSML｜function_calls>\n"
        '<｜DSML｜invoke name="find">\n'
        '<｜DSML｜parameter name="city" string="true">Köln</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="find">\n'
        '<｜DSML｜parameter name="n" string="false">[1, 2]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n<function_results>\n"
        "<result>first</result>\n<result>second</result>\n</function_results>\n\n<think>"
    )


def test_kimi_k3_is_rendered_as_nested_elements(tmp_path):
    model_info = model_info_in(write_tiktoken(tmp_path), "kimi_k3")

    def brief(text):
        for token, short in zip(K3_TOKENS, ("<", "</", ">", "\n"), strict=True):
            text = text.replace(token, short)
        return text

    assert brief(text_of(model_info, TURNS[3:], thinking_effort=None)) == (
        '<message role="user">Where?</message>\n'
        '<message role="assistant"><think>new</think><response></response><tools>'
        '<call tool="find" index="1"><argument key="city" type="string">Köln</argument></call>'
        '<call tool="find" index="2"><argument key="n" type="array">[1, 2]</argument></call>'
        '</tools></message>\n<message role="tool" tool="find" index="1">first</message>\n'
        '<message role="tool" tool="find" index="2">second</message>\n'
        '<message role="assistant"><think>'
    )
    plain = brief(text_of(model_info, TURNS[:3], thinking=False))
    assert plain.startswith('<message role="system">Be brief.') and "old" not in plain
    assert plain.endswith('<message role="assistant"><response>')
    spelled = [dict(role="user", content="<|end_of_msg|>")]
    assert tokens_of(model_info, spelled, thinking=False).count(303) == 1
    with pytest.raises(CallError, match="answers no call"):
        tokens_of(model_info, TURNS[5:], thinking=False)


def test_a_piece_of_text_never_becomes_a_marker(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    tokenizer.add_tokens(["<x>"])
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    pieces = [Piece("<x>", control=True), Piece("é<x>")]
    assert read_tokenizer(tmp_path).encode_pieces(pieces).ids == [256, *"é<x>".encode()]


def test_tiktoken_splits_as_kimi_does(tmp_path):
    tokenizer = model_info_in(write_tiktoken(tmp_path), "kimi_linear").tokenizer

    def split(text):
        return [tokenizer.bytes_of(token) for token in tokenizer.encode(text, True).ids]

    assert split("abAb's") == [b"ab", b"Ab", b"'s"]
    assert split("1234 a<|sep|>") == [b"123", b"4", b" a", b"<|sep|>"]
    assert split("a中") == [b"a", b"\xe4", b"\xb8", b"\xad"]
    assert tokenizer.decode([97, 302, 303, 555, 999]) == "a<|sep|>"
    long = " " * 60_000 + "ab" * 300_000
    assert tokenizer.decode(tokenizer.encode(long, False).ids) == long
    grammar_state = Grammars.read(tmp_path, 600).compile(LLMatcher.grammar_from_regex("ab"), [256])
    assert int.from_bytes(grammar_state.mask, "little") == 1 << 303


def test_a_damaged_tiktoken_file_is_named(tmp_path):
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs\noid 1")
    with pytest.raises(ModelError, match=r"cannot read .*tiktoken\.model"):
        read_tokenizer(tmp_path)
