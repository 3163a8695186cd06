"""Reasoning and tool-call parsers of each format, and their structured-output grammars."""

import json
import random
import re
from contextlib import nullcontext

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

from disagg.common.rpc import CallError
from disagg.gateway.chat import formats
from disagg.gateway.chat.formats.base import Call
from disagg.gateway.chat.formats.parameters import arguments_schema
from disagg.gateway.chat.grammars.constraints import read_constraint
from disagg.gateway.chat.grammars.reply_grammar import ToolSpec, reply_grammar
from disagg.gateway.chat.grammars.schemas import SchemaError
from disagg.gateway.chat.reply_parser import ParserOptions, ReplyParser
from disagg.gateway.chat.reply_text import ReplyText
from disagg.tokenizer.tokenizer import read_tokenizer
from disagg.v1.inference_pb2 import GenerateRequest, GenerateResponse
from disagg.worker.grammars import Grammars
from tests.support import replies
from tests.support.replies import FORMATS, NO_TOKENS, Parsed, joined, tokens_of
from tests.support.tokenizer import END, write_tokenizer

TOOLS = {
    "find": {"properties": {"city": {"type": "string"}, "zip": {"type": "string"}, "days": {}}},
    "now": {},
}
CALLS = [Call("find", {"city": ' 京 "a" <b>\n', "zip": "007", "days": [1, 2]}), Call("now", {})]
_JSON = r'{"city": " 京 \"a\" <b>\n", "zip": "007", "days": [1, 2]}'
# Reasoning that the prompt has opened, content, and CALLS.
SAMPLES = {
    "QWEN3": (
        "\nHm, a < b.\n</think>\n\nLet me see.\n"
        f'<tool_call>\n{{"name": "find", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    ),
    "QWEN3_CODER": (
        "Hm, a < b.\n</think>\n\nLet me see.\n<tool_call>\n<function=find>\n"
        '<parameter=city>\n 京 "a" <b>\n\n</parameter>\n<parameter=zip>\n007\n</parameter>\n'
        "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
    "LING": (
        "Hm, a < b.</think>Let me see.\n<tool_call>find\n"
        '<arg_key>city</arg_key>\n<arg_value> 京 "a" <b>\n</arg_value>'
        "<arg_key>zip</arg_key>\n<arg_value>007</arg_value>"
        "<arg_key>days</arg_key>\n<arg_value>[1, 2]</arg_value>\n</tool_call>\n"
        "<tool_call>now\n\n</tool_call>"
    ),
    "GLM": (
        "Hm, a < b.</think>Let me see.<tool_call>find"
        '<arg_key>city</arg_key><arg_value> 京 "a" <b>\n</arg_value>'
        "<arg_key>zip</arg_key><arg_value>007</arg_value>"
        "<arg_key>days</arg_key><arg_value>[1, 2]</arg_value></tool_call><tool_call>now</tool_call>"
    ),
    "KIMI_K2": (
        "Hm, a < b.</think>Let me see.<|tool_calls_section_begin|>"
        f"<|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>"
        "<|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ),
    "KIMI_K3": (
        "Hm, a < b.<|close|>think<|sep|><|open|>response<|sep|>Let me see.<|close|>response<|sep|>"
        '<|open|>tools<|sep|><|open|>call tool="find" index="1"<|sep|>'
        '<|open|>argument key="city" type="string"<|sep|> 京 "a" <b>\n<|close|>argument<|sep|>'
        '<|open|>argument key="zip" type="string"<|sep|>007<|close|>argument<|sep|>'
        '<|open|>argument key="days" type="array"<|sep|>[1, 2]<|close|>argument<|sep|>'
        '<|close|>call<|sep|><|open|>call tool="now" index="2"<|sep|><|close|>call<|sep|>'
        "<|close|>tools<|sep|><|close|>message<|sep|>"
    ),
    "DEEPSEEK_V3": (
        "Hm, a < b.\n</think>\n\nLet me see.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>"
        f"function<｜tool▁sep｜>find\n```json\n{_JSON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>"
        "function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "DEEPSEEK_V31": (
        "Hm, a < b.</think>Let me see.<｜tool▁calls▁begin｜>"
        f"<｜tool▁call▁begin｜>find<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "DEEPSEEK_V32": (
        'Hm, a < b.</think>Let me see.\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="find">\n'
        '<｜DSML｜parameter name="city" string="true"> 京 "a" <b>\n</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="zip" string="true">007</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">[1, 2]</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="now">\n\n</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls>"
    ),
}


@pytest.fixture(params=SAMPLES)
def name(request):
    return request.param


@pytest.fixture
def fmt(name):
    return getattr(formats, name)


def parse(fmt, pieces, thinking=True, tools=TOOLS, **options):
    return replies.parse(fmt, pieces, tools, start="reasoning" if thinking else "reply", **options)


def however_cut(fmt, text, **options):
    whole = parse(fmt, [text], **options)
    for at in range(len(text) + 1):
        assert parse(fmt, [text[:at], text[at:]], **options) == whole, at
    assert parse(fmt, text, **options) == whole
    return whole


def test_a_reply_reads_the_same_wherever_it_is_cut(name, fmt):
    expected, sample = Parsed("Hm, a < b.", "Let me see.", CALLS), SAMPLES[name]
    assert however_cut(fmt, sample) == expected
    assert however_cut(fmt, f"\n{fmt.think_open}{sample}", thinking=False) == expected
    assert however_cut(fmt, sample, one_call=True).calls == CALLS[:1]
    assert fmt.write_calls(CALLS) in sample


def test_content_and_reasoning_stream_before_their_end(fmt):
    parser = ReplyParser(fmt, ParserOptions(TOOLS, start="reasoning"), NO_TOKENS)
    assert joined(parser.push("So far")).reasoning == "So far"
    assert joined(parser.push(f"{fmt.think_close}{fmt.content_open}Hello")).content == "Hello"


def test_text_with_no_markers_is_left_as_it_is(fmt):
    for text in ("", " \n", "  a <b> <thin \n\n", f"See {fmt.think_open}x{fmt.think_close} "):
        assert however_cut(fmt, text, thinking=False) == Parsed(content=text)


def test_a_malformed_or_unfinished_call_is_text_unless_calls_are_streamed(fmt):
    whole = fmt.write_calls(CALLS[:1])
    unfinished = [whole[:at] for at in range(whole.index("[1, 2]") + 6)]
    for text in unfinished:
        for cut in (True, False) if "city" not in text else (True,):
            assert parse(fmt, ["Well. ", text], False, cut=cut) == Parsed(content=f"Well. {text}")
    for bad in (whole.replace("find", ""), whole.replace("[1, 2]", "[1, 2").replace("zip", "city")):
        assert however_cut(fmt, bad, thinking=False) == Parsed(content=bad)
    assert however_cut(fmt, whole, thinking=False, tools={}) == Parsed(content=whole)
    mixed = however_cut(fmt, fmt.write_calls([Call("", {}), CALLS[1]]), thinking=False)
    assert mixed.calls == CALLS[1:] and fmt.write(Call("", {}), 0) in mixed.content


def test_a_value_may_hold_the_marker_that_closes_a_call(fmt):
    calls = [Call("find", {"city": f"a{fmt.call_close}b"}), CALLS[1]]
    assert however_cut(fmt, fmt.write_calls(calls), thinking=False) == Parsed(calls=calls)


def test_damaged_replies_read_the_same_wherever_they_are_cut(name, fmt):
    rng, sample = random.Random(0), SAMPLES[name]
    for _ in range(150):
        a, b, c = sorted(rng.choices(range(len(sample)), k=3))
        text = sample[:a] + rng.choice([" ", *fmt.markers]) + sample[b:] + sample[c:]
        options = {key: rng.random() < 0.5 for key in ("thinking", "cut", "stream_calls")}
        assert parse(fmt, text, **options) == parse(fmt, [text], **options), text


def test_glm_values_take_their_type_from_the_schema():
    def read(text, schema):
        call = f"<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>{text}</arg_value>\n</tool_call>"
        tools = {"f": {"properties": {"x": schema}}}
        return replies.read(formats.GLM, call, tools).calls[0].arguments["x"]

    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    assert [read("12", {"type": kind}) for kind in ("string", "integer")] == ["12", 12]
    assert [read(text, optional) for text in ("null", "true", '"a"')] == [None, "true", '"a"']


STRICT = {
    "type": "object",
    "$defs": {"point": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}},
    "properties": {
        "note": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "unit": {"enum": ["c", "cm", "12", 3]},
        "at": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
        "all": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        "n": {"type": "integer", "minimum": 1, "maximum": 20},
        "either": {"oneOf": [{"const": True}, {"type": "string", "maxLength": 2}]},
    },
    "required": ["code", "at"],
    "additionalProperties": False,
}


@pytest.fixture(params=["tokens", "text"])
def tokenizer(request, name, fmt, tmp_path):
    """Whether the markers are special tokens, as they are in the family's own checkpoints."""
    tokenizer = Tokenizer.from_file(str(write_tokenizer(tmp_path) / "tokenizer.json"))
    markers = tokens_of(name, fmt) if request.param == "tokens" else ()
    tokenizer.add_special_tokens(["<end>", *markers])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": END}))
    return read_tokenizer(tmp_path), Grammars.read(tmp_path, 288)


def random_reply(fmt, tokenizer, grammar, tools, thinking, rng):
    """The reply of a model that picks at random, but soon tries to end any free text."""
    tokenizer, grammars = tokenizer
    grammar_state, reply, wish = grammars.compile(grammar, []), GenerateResponse(), []
    start = "reasoning" if thinking == "open" else "reply"
    options = ParserOptions(tools, start, structured=True, strict=tools)
    text = ReplyText(tokenizer, [], [], ReplyParser(fmt, options, tokenizer.control))
    wishes = [fmt.think_close, fmt.content_close, fmt.call_start if fmt.bare else fmt.calls_open]
    wishes += [getattr(fmt, "value_close", '"'), '"']
    for step in range(20_000):
        bits = np.unpackbits(np.frombuffer(grammar_state.mask, np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits).tolist()
        if not wish and len(allowed) > 100 and rng.random() < 0.5:
            wish = tokenizer.encode(rng.choice(wishes + ["<end>"] * (step > 200)), False).ids
        token, wish = (
            (wish[0], wish[1:]) if wish and wish[0] in allowed else (rng.choice(allowed), [])
        )
        if token == END:
            text.flush()
            text.write(reply)
            return reply
        text.push(token)
        grammar_state.advance([token])
        assert not grammar_state.failure
    raise AssertionError("the reply never ends")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("content", ["none", "any", STRICT], ids=["forced", "auto", "or JSON"])
def test_whatever_a_grammar_allows_is_read_as_valid(fmt, tokenizer, content):
    rng, tools, calls = random.Random(0), {"go": STRICT, "go_on": arguments_schema({})}, 0
    specs = [ToolSpec(name, schema, True) for name, schema in tools.items()]
    for thinking in ("open", "off", "off") * 3:
        grammar = reply_grammar(fmt, tokenizer[0], thinking, content, specs, one_call=False)
        reply = random_reply(fmt, tokenizer, grammar, tools, thinking, rng)
        for call in reply.tool_calls:
            jsonschema.validate(json.loads(call.arguments), tools[call.name])
        if content == "none":
            assert reply.tool_calls and not reply.text
        elif content == "any":
            assert fmt.bare or fmt.call_open not in reply.text
        elif not reply.tool_calls:
            jsonschema.validate(json.loads(reply.text), STRICT)
        calls += len(reply.tool_calls)
    assert calls


def test_a_regex_holds_the_content_of_every_format(fmt, tokenizer):
    rng, pattern = random.Random(0), "[a-c]{1,3}-[0-9]"
    content = read_constraint(GenerateRequest(regex=pattern))
    for thinking in ("open", "off") * 2:
        grammar = reply_grammar(fmt, tokenizer[0], thinking, content, [], one_call=False)
        assert re.fullmatch(pattern, random_reply(fmt, tokenizer, grammar, {}, thinking, rng).text)


def test_a_grammar_allows_what_the_model_was_trained_to_write(name, fmt, tokenizer):
    tokenizer, grammars = tokenizer
    specs = [ToolSpec(name, arguments_schema(schema), True) for name, schema in TOOLS.items()]
    forced = SAMPLES[name].replace("Let me see.\n\n", "\n\n").replace("Let me see.\n", "")
    for thinking, content, text in (
        ("open", "any", SAMPLES[name]),
        ("allowed", "none", fmt.think_open + forced.replace("Let me see.", "")),
    ):
        grammar = reply_grammar(fmt, tokenizer, thinking, content, specs, one_call=False)
        assert not grammars.compile(grammar, [*tokenizer.encode(text, False).ids, END]).failure


@pytest.mark.parametrize("name", ["DEEPSEEK_V32"])
def test_a_required_call_has_the_blank_line_before_it(fmt, tokenizer):
    tokenizer, grammars = tokenizer
    specs = [ToolSpec("now", arguments_schema({}), True)]
    for thinking, thought in (("off", ""), ("open", "Hm</think>")):
        grammar = reply_grammar(fmt, tokenizer, thinking, "none", specs, one_call=True)
        for lines in range(4):
            text = thought + "\n" * lines + fmt.write_calls(CALLS[1:])
            with nullcontext() if lines == 2 else pytest.raises(CallError):
                grammars.compile(grammar, [*tokenizer.encode(text, False).ids, END])


def test_a_tagged_call_refuses_a_schema_it_cannot_enforce(tmp_path):
    tokenizer = read_tokenizer(write_tokenizer(tmp_path))
    specs = [ToolSpec("f", STRICT | {"minProperties": 3}, strict=True)]
    with pytest.raises(SchemaError, match="minProperties"):
        reply_grammar(formats.GLM, tokenizer, "off", "none", specs, one_call=False)
