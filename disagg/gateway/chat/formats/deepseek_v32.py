"""Chat renderer for DeepSeek-V3.2, whose checkpoint has no chat template."""

from collections.abc import Mapping
from itertools import groupby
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
    system = [message["content"] for message in messages if message["role"] == "system"]
    prompt = _BEGIN + "\n\n".join(system)
    if tools:
        prompt += "\n\n" + describe_tools(tools, fmt)
    turns = [(n, message) for n, message in enumerate(messages) if message["role"] != "system"]
    for role, group in groupby(turns, lambda turn: turn[1]["role"]):
        run = list(group)
        thinks = thinking and run[-1][0] >= last_user
        cue = fmt.think_open if thinks else fmt.think_close
        if role == "user":
            earlier = _ASSISTANT + fmt.think_close
            prompt += earlier.join(_USER + m["content"] for _, m in run) + _ASSISTANT + cue
        elif role == "tool":
            results = "".join(f"\n<result>{m['content']}</result>" for _, m in run)
            prompt += f"\n\n<function_results>{results}\n</function_results>\n\n{cue}"
        elif role == "assistant":
            prompt += "".join(_reply(message, thinks) for _, message in run)
        else:
            raise ChatError(f"this model knows no role {role[:40]!r}")
    if not turns or turns[-1][1]["role"] == "assistant":
        prompt += _ASSISTANT + (fmt.think_open if thinking else fmt.think_close)
    return prompt


def _reply(message: Message, thinks: bool) -> str:
    thought = message.get("reasoning_content", "") + DEEPSEEK_V32.think_close if thinks else ""
    calls = "\n\n" + DEEPSEEK_V32.write_calls(made) if (made := calls_of(message)) else ""
    return thought + message["content"] + calls + _END
