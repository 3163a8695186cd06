"""Markers where they are not structure: in arguments, in reasoning, and in slips of the model."""

import json
import random
import sys

import pytest

from disagg.gateway.chat import formats
from disagg.gateway.chat.formats import DEEPSEEK_V32, GLM, KIMI_K3, LLAMA3, QWEN3, QWEN3_CODER
from disagg.gateway.chat.formats.base import Call
from disagg.gateway.chat.formats.json_calls import JsonCalls
from disagg.gateway.chat.parsing import scanner
from disagg.gateway.chat.reply_parser import ParserOptions, ReplyParser
from disagg.tokenizer.control_tokens import ControlTokens
from tests.support.replies import FORMATS, NO_TOKENS, Parsed, joined, parse, read, tokens_of

STRING = {"type": "string"}
TOOLS = {
    "save": {"properties": {"text": STRING, "path": STRING, "more": {"type": "array"}}},
    "erase": {"properties": {"path": STRING}},
    "now": {},
}
ERASE, NOW = Call("erase", {"path": "a"}), Call("now", {})
TAGGED = pytest.mark.parametrize("name", ["GLM", "LING", "DEEPSEEK_V32", "KIMI_K3", "QWEN3_CODER"])
MARKED = pytest.mark.parametrize("name", [name for name in FORMATS if name != "LLAMA3"])


@pytest.fixture(params=FORMATS)
def name(request):
    return request.param


@pytest.fixture
def fmt(name):
    return getattr(formats, name)


def save(text):
    return Call("save", {"text": text})


def assert_round_trip(fmt, text):
    """As the only argument, before another, and before another call."""
    for calls in ([save(text)], [Call("save", {"text": text, "path": "b"})], [save(text), ERASE]):
        for stream_calls in (False, True):
            written = fmt.write_calls(calls)
            assert read(fmt, written, TOOLS, stream_calls=stream_calls) == Parsed(calls=calls)


def test_example_calls_in_a_string_are_not_calls(fmt):
    one, two = fmt.write_calls([ERASE]), fmt.write_calls([NOW, ERASE, ERASE])
    nested = fmt.write_calls([Call("save", {"text": two, "path": "c"})])
    for text in (f"Like {one} or {one}.", one + one, two, f"{nested}\n"):
        assert_round_trip(fmt, text)


def test_any_marker_may_stand_in_a_string(fmt):
    for marker in [*fmt.markers, getattr(fmt, "value_close", '"}')]:
        for text in (f"It ends with {marker} as a rule.", marker):
            assert_round_trip(fmt, text)


@TAGGED
def test_parts_of_a_call_may_stand_in_a_string(fmt):
    opening, closing = fmt.value_open("k", "string", True), fmt.value_close
    ending = closing + fmt.tail + fmt.call_close
    assert_round_trip(fmt, f"It starts with {opening} as a rule.")
    assert_round_trip(fmt, f"It ends with {ending}, as in {fmt.write_calls([ERASE] * 2)}.")
    path = fmt.value_open("path", "string", True)
    assert_round_trip(fmt, f"Two are {opening}1{closing}{path}2{closing}, in turn.")


def random_calls(fmt, rng, words):
    def text():
        return "".join(rng.choices(words, k=rng.randrange(6)))

    def arguments():
        values = dict(text=text(), path=text(), more=[text(), {text(): rng.random()}, None])
        return {key: values[key] for key in rng.sample(list(values), rng.randrange(4))}

    return [Call("save", arguments()) for _ in range(rng.randint(1, 3))]


def chunks(rng, text):
    while text:
        yield text[: (size := rng.randint(1, 12))]
        text = text[size:]


PLAIN = ["a", " ", "\n", '"', "\\", "12", "null", "{", "]", "<", "京", "😀", "\x00", ";"]


def fragments(fmt):
    """Every marker, and every start and end of a written call."""
    whole = fmt.write_calls([Call("save", {"text": "a", "path": "b"}), NOW, ERASE])
    return fmt.markers * 9 + [part for n in range(len(whole)) for part in (whole[:n], whole[n:])]


def test_any_arguments_parse_back_when_markers_are_tokens(name, fmt):
    """The arguments spell markers with ordinary tokens."""
    rng, tokens = random.Random(0), tokens_of(name, fmt)
    control = ControlTokens({token: n for n, token in enumerate(tokens)})
    for _ in range(150):
        calls = random_calls(fmt, rng, rng.sample(fragments(fmt), 14) + PLAIN)
        written = fmt.write_calls(json_map(calls, lambda text: "\ue000".join(text)))
        parser = ReplyParser(fmt, ParserOptions(TOOLS, stream_calls=rng.random() < 0.5), control)
        events = []
        for n, part in enumerate(control.pattern.split(written)):
            for chunk in [part] if n % 2 else chunks(rng, part.replace("\ue000", "")):
                events += parser.push(chunk, is_token=bool(n % 2))
        parsed = joined(events + parser.flush())
        if fmt is QWEN3_CODER and "parameter" in str(calls):
            # Only its calls' tags are tokens. Text can still never add a call.
            assert len(parsed.calls) <= len(calls), written
            assert all(call.name == "save" for call in parsed.calls), written
        else:
            assert parsed == Parsed(calls=calls), written


@pytest.mark.timeout(30)  # a parser that stands still fills the memory
@pytest.mark.parametrize("whole_markers", [False, True])
def test_any_reply_is_parsed_to_its_end_whichever_markers_are_tokens(name, fmt, whole_markers):
    rng = random.Random(0)
    tokens = [m for m in fmt.markers if len(m) > 1] if whole_markers else tokens_of(name, fmt)
    control = ControlTokens({token: n for n, token in enumerate(tokens)})
    words = fragments(fmt) + [fmt.write_calls([ERASE])] * 20 + PLAIN

    def parsed(text, split, cut):
        parser, events = ReplyParser(fmt, ParserOptions(TOOLS, stream_calls=True), control), []
        for n, part in enumerate(control.pattern.split(text)):
            for chunk in split(part) if not n % 2 else [part]:
                events += parser.push(chunk, is_token=bool(n % 2))
        return joined(events + parser.flush(cut))

    for _ in range(60):
        text, cut = "".join(rng.choices(words, k=rng.randint(1, 8))), rng.random() < 0.3
        assert parsed(text, lambda part: [part], cut) == parsed(text, list, cut), text


def json_map(calls, change):
    def changed(value):
        if isinstance(value, dict):
            return {change(key): changed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, str) else value

    return [Call(name, {k: changed(v) for k, v in given.items()}) for name, given in calls]


def test_arguments_with_markers_parse_back_as_plain_text(fmt):
    """With unquoted strings, a value that is itself the middle of a reply has two readings. So
    those formats get whole calls and single markers; the others get any fragment."""
    rng = random.Random(1)
    for _ in range(150):
        if isinstance(fmt, JsonCalls):
            words = rng.sample(fragments(fmt), 14)
        else:
            words = [fmt.write_calls(random_calls(fmt, rng, PLAIN)) for _ in range(5)]
            words += [f"({marker})" for marker in (*fmt.markers, fmt.value_close)]
        calls = random_calls(fmt, rng, words + PLAIN)
        written, streams = fmt.write_calls(calls), rng.random() < 0.5
        parsed = parse(fmt, chunks(rng, written), TOOLS, stream_calls=streams)
        assert parsed == Parsed(calls=calls), written


def test_a_call_that_is_cut_short_stays_one_unfinished_call(fmt):
    call = Call("save", {"text": fmt.write_calls([ERASE, ERASE]) + "\n.", "more": [1, "]"]})
    written, expected = fmt.write_calls([call]), json.dumps(call.arguments, ensure_ascii=False)
    for at in range(written.index("text"), len(written)):
        parsed = parse(fmt, [written[:at]], TOOLS, cut=True, stream_calls=True)
        ((name, arguments),) = parsed.calls
        assert (name, parsed.content) == ("save", "")
        assert arguments == call.arguments or (arguments and expected[:-1].startswith(arguments))
        whole = parse(fmt, [written[:at]], TOOLS, cut=True)
        assert whole in (Parsed(content=written[:at]), Parsed(calls=[call]))


@pytest.mark.parametrize("key", ["text", "more"])
def test_a_name_and_arguments_stream_as_they_are_made(fmt, key):
    long = "word " * 200
    written = fmt.write_calls([Call("save", {key: long if key == "text" else [long]})])
    parser = ReplyParser(fmt, ParserOptions(TOOLS, stream_calls=True), NO_TOKENS)
    ((name, arguments),) = joined(parser.push(written[: written.index(long) + 500])).calls
    assert name == "save" and arguments.endswith(long[:500])


def test_a_malformed_call_never_has_valid_arguments():
    for fmt, good, bad in (
        (GLM, "<arg_key>path", "<arg_key>text"),
        (GLM, "</arg_key>", ""),
        (GLM, "[1]", '[1], "path": [2]'),
        (DEEPSEEK_V32, "[1]", "[1,"),
        (QWEN3, "[1]", "NaN"),
        (QWEN3, '"a", ', '"a"}, '),
    ):
        written = fmt.write_calls([Call("save", {"text": "a", "path": "b", "more": [1]})])
        written = written.replace(good, bad, 1)
        ((name, arguments),) = read(fmt, written, TOOLS, stream_calls=True).calls
        assert name == "save" and isinstance(arguments, str)
        assert read(fmt, written, TOOLS) == Parsed(content=written)


@TAGGED
def test_a_missing_closing_tag_is_made_up_for(fmt):
    calls = [Call("save", {"text": "a", "path": "b"}), ERASE]
    parts = fmt.write_calls(calls).split(fmt.value_close)
    for n in range(1, len(parts)):
        written = fmt.value_close.join(parts[:n]) + fmt.value_close.join(parts[n:])
        assert read(fmt, written, TOOLS) == Parsed(calls=calls), written
    call = save(f"See {fmt.write_calls([NOW, ERASE, ERASE])}.")
    written = "".join(fmt.write_calls([call]).rpartition(fmt.value_close)[::2])
    assert read(fmt, written, TOOLS) == Parsed(calls=[call])


def test_other_slips_whose_meaning_is_plain():
    for fmt, written in (
        (GLM, GLM.write_calls([ERASE]).removesuffix("</tool_call>")),
        (QWEN3, QWEN3.write_calls([ERASE]).removesuffix("</tool_call>")),
        (QWEN3, QWEN3.write_calls([ERASE]).replace("}}", "}")),
        (QWEN3, '<tool_call>{"arguments": {"path": "a"}, "name": "erase"}</tool_call>'),
        (QWEN3, r'<tool_call>{"name": "erase", "arguments": "{\"path\": \"a\"}"}</tool_call>'),
        (QWEN3_CODER, QWEN3_CODER.write_calls([ERASE]).replace("\n", "")),
        (QWEN3_CODER, QWEN3_CODER.write_calls([ERASE]).removesuffix("</tool_call>")),
        (QWEN3_CODER, QWEN3_CODER.write_calls([ERASE]).replace("</function>", "")),
        (DEEPSEEK_V32, '<｜DSML｜invoke name="erase">\n{"path": "a"}\n</｜DSML｜invoke>'),
    ):
        assert read(fmt, written, TOOLS, stream_calls=True) == Parsed(calls=[ERASE]), written
    written = QWEN3.write_calls([save("a b")]).replace("a b", "a\nb")
    assert read(QWEN3, written, TOOLS).calls == [save("a\nb")]


@MARKED
def test_a_mention_in_the_content_is_content_and_hides_no_call(fmt):
    text = f"Write {fmt.calls_open} and {fmt.call_open}...{fmt.call_close} with <arg_key> tags."
    written = text + fmt.write_calls([ERASE]) + " Then" + fmt.write_calls([NOW]) + " done."
    parsed = read(fmt, written, TOOLS, stream_calls=True)
    assert parsed == Parsed("", text + " Then done.", [ERASE, NOW])


def test_all_before_the_close_of_reasoning_is_reasoning(fmt):
    whole = fmt.write_calls([ERASE])
    for mention in (fmt.call_open, fmt.content_open, whole, whole[: whole.index("path")]):
        thought = f"I could write {mention} here."
        parsed = read(fmt, f"{thought}{fmt.think_close}No.", TOOLS, start="reasoning")
        assert parsed == Parsed(thought, "No.")


@MARKED
def test_calls_that_end_unclosed_reasoning_are_delivered_unless_it_was_cut(fmt):
    options, calls = dict(start="reasoning", stream_calls=True), fmt.write_calls([NOW, save("a")])
    for thought in ("Hm.", f"Not {fmt.write_calls([ERASE])} but:"):
        written = f"{thought}\n{calls}"
        assert read(fmt, written, TOOLS, **options) == Parsed(thought, "", [NOW, save("a")])
        assert read(fmt, written, TOOLS, cut=True, **options) == Parsed(written)
        assert read(fmt, written + " No.", TOOLS, **options) == Parsed(written + " No.")


def test_a_response_that_opens_in_unclosed_reasoning_is_delivered():
    written = f"Hm.{KIMI_K3.content_open}Yes.{KIMI_K3.content_close}"
    for tools in ({}, TOOLS):
        assert read(KIMI_K3, written, tools, start="reasoning") == Parsed("Hm.", "Yes.")


ONLY_STRINGS = [
    STRING | {"minLength": 1},
    {"oneOf": [STRING, {"const": "x"}], "description": "d"},
    {"allOf": [{"$ref": "#/$defs/word"}], "maxLength": 9},
]


@pytest.mark.parametrize("schema", ONLY_STRINGS)
def test_what_can_only_be_a_string_arrives_unchanged(schema):
    tools = {"save": {"properties": {"text": schema}, "$defs": {"word": STRING}}}
    for text in (' "a" ', "a b", "12", "null", "[1]", ""):
        calls = [save(text)]
        assert read(GLM, GLM.write_calls(calls), tools).calls == calls
        mislabelled = DEEPSEEK_V32.write_calls(calls).replace('"true"', '"false"')
        assert read(DEEPSEEK_V32, mislabelled, tools).calls == [save(text.replace(' "a" ', "a"))]


def test_qwen_coder_writes_literals_as_python_does():
    types = dict(a="boolean", b=["integer", "null"], c="string")
    tools = {"set": {"properties": {key: {"type": type} for key, type in types.items()}}}
    written = QWEN3_CODER.write_calls([Call("set", dict(a="False", b="None", c="True"))])
    assert read(QWEN3_CODER, written, tools).calls == [Call("set", dict(a=False, b=None, c="True"))]
    assert formats.format_for("qwen3_moe", written) is QWEN3_CODER


def test_bare_json_is_a_call_only_of_a_tool_that_was_offered():
    written = '{"name": "erase", "parameters": {"path": "a"}}'
    for text in (written, f"<|python_tag|>{written}\n", '{"type": "function", ' + written[1:]):
        assert read(LLAMA3, text, TOOLS, stream_calls=True) == Parsed(calls=[ERASE])
    for text in (
        written.replace("erase", "Ann"),
        written.replace("}}", '}, "about": 1}'),
        '{"name": "erase", "age": 3}',
        f"{written} would erase it.",
        f"Try {written}",
    ):
        assert read(LLAMA3, text, TOOLS, stream_calls=True) == Parsed(content=text)


def test_the_text_that_is_scanned_grows_no_faster_than_the_reply(fmt, monkeypatch):
    """Counts the characters that the scanner holds at each step, and the function calls."""
    call = fmt.write_calls([save("VALUE")])
    start, end = call.split("VALUE")
    feed, work = scanner.Scanner.feed, [0]

    def counting_feed(self, *arguments):
        feed(self, *arguments)
        work[0] += len(self._window)

    def count_call(*_):
        work[0] += 1

    def work_for(text, options):
        work[0] = 0
        sys.setprofile(count_call)
        try:
            parse(fmt, chunks(random.Random(0), text), TOOLS, stream_calls=True, **options)
        finally:
            sys.setprofile(None)
        return work[0]

    monkeypatch.setattr(scanner.Scanner, "feed", counting_feed)
    monkeypatch.setattr(scanner, "MAX_REWINDS", 2)
    for lead, unit in (
        ("", " " * 40),
        (start, " " * 40),
        ("", start),
        (start, end),
        ("", call + "x"),
    ):
        for options in ({}, {"start": "reasoning"}):
            few, many = (work_for(lead + unit * n, options) for n in (25, 100))
            assert many < 5 * few, (lead, unit)
