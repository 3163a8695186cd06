"""Runs the reply parser on text, and joins what it gives."""

import json
from dataclasses import dataclass, field

from disagg.gateway.chat import formats
from disagg.gateway.chat.formats.base import Call, ReplyFormat
from disagg.gateway.chat.reply_parser import ParserOptions, ReplyParser
from disagg.tokenizer.control_tokens import ControlTokens

FORMATS = [name for name, value in vars(formats).items() if isinstance(value, ReplyFormat)]
NO_TOKENS = ControlTokens({})
_TOKENS = {
    "KIMI_K3": ["<|open|>", "<|close|>", "<|sep|>"],
    "QWEN3_CODER": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "DEEPSEEK_V32": ["｜DSML｜", "</think>"],
}


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # arguments that are not JSON stay text


def tokens_of(name, fmt):
    """The markers' tokens in the family's own checkpoints."""
    return _TOKENS.get(name, [marker for marker in fmt.markers if len(marker) > 1])


def joined(events):
    def text_of(kind):
        return "".join(event.text for event in events if event.kind == kind)

    calls = []
    for kind, text in events:
        if kind == "call":
            calls.append((text, []))
        elif kind == "arguments":
            calls[-1][1].append(text)
    calls = [Call(name, _loaded("".join(pieces))) for name, pieces in calls]
    return Parsed(text_of("reasoning"), text_of("content"), calls)


def parse(fmt, pieces, tools, cut=False, **options):
    parser = ReplyParser(fmt, ParserOptions(tools, **options), NO_TOKENS)
    events = [event for piece in pieces for event in parser.push(piece)]
    return joined(events + parser.flush(cut))


def read(fmt, text, tools, **options):
    """Parses a text whole, and checks that a character at a time gives the same."""
    whole = parse(fmt, [text], tools, **options)
    assert parse(fmt, text, tools, **options) == whole, text
    return whole


def _loaded(text):
    try:
        return json.loads(text)
    except ValueError:
        return text
