"""Chat renderer for DeepSeek-V3.2, whose checkpoint has no chat template."""

from collections.abc import Mapping
from itertools import groupby, takewhile
from typing import Any

from disagg.gateway.chat.formats.conversation import ChatError, Message, Messages, Tools, calls_of
from disagg.gateway.chat.formats.tagged_calls import DEEPSEEK_V32
from disagg.gateway.chat.formats.tool_text import describe_tools

_BEGIN, _END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"


def render(messages: Messages, tools: Tools, variables: Mapping[str, Any]) -> str:
    """Renders the prompt. Reasoning is off by default, and kept only after the last user turn."""
    fmt, thinking = DEEPSEEK_V32, bool(variables.get("thinking"))
    last_user = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=-1)
    system = [m["content"] for m in takewhile(lambda m: m["role"] == "system", messages)]
    parts = [_BEGIN, "\n\n".join(system), "\n\n" + describe_tools(tools, fmt) if tools else ""]
    # What leads into the assistant's turn waits until later system messages have been written.
    lead = ""
    turns = list(enumerate(messages))[len(system) :]
    for role, group in groupby(turns, lambda turn: turn[1]["role"]):
        run = list(group)
        thinks = thinking and run[-1][0] >= last_user
        cue = fmt.think_open if thinks else fmt.think_close
        if role == "system":
            parts += ["\n\n" if lead else "", "\n\n".join(m["content"] for _, m in run)]
            continue
        if role == "user":
            earlier = _ASSISTANT + fmt.think_close
            parts += [lead, earlier.join(_USER + m["content"] for _, m in run)]
            lead = _ASSISTANT + cue
        elif role == "tool":
            results = "".join(f"\n<result>{m['content']}</result>" for _, m in run)
            parts += [lead, f"\n\n<function_results>{results}\n</function_results>"]
            lead = f"\n\n{cue}"
        elif role == "assistant":
            parts += [lead, *(_reply(message, thinks) for _, message in run)]
            lead = ""
        else:
            raise ChatError(f"this model knows no role {role[:40]!r}")
    return "".join([*parts, lead or _ASSISTANT + (fmt.think_open if thinking else fmt.think_close)])


def _reply(message: Message, thinks: bool) -> str:
    thought = message.get("reasoning_content", "") + DEEPSEEK_V32.think_close if thinks else ""
    calls = "\n\n" + DEEPSEEK_V32.write_calls(made) if (made := calls_of(message)) else ""
    return thought + message["content"] + calls + _END
