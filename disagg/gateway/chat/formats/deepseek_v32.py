"""Chat renderer for DeepSeek-V3.2, whose checkpoint has Python code in place of a template."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby, takewhile
from typing import Any

from disagg.common.errors import ModelError
from disagg.common.hub import DEEPSEEK_V32_ENCODER
from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.conversation import (
    ChatError,
    Message,
    Messages,
    Render,
    Tools,
    calls_of,
)
from disagg.gateway.chat.formats.prompt_code import PromptCode, missing, refusal
from disagg.gateway.chat.formats.tagged_calls import DEEPSEEK_V32, DSML

_BEGIN, _END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
_WORDING = "TOOLS_SYSTEM_TEMPLATE"


def renderer(code: PromptCode) -> Render:
    """The text that introduces tools is a constant in that code, so none of it is run."""
    if (wording := code.constant(DEEPSEEK_V32_ENCODER, _WORDING)) is None:
        return partial(_render, refusal("tools", missing(DEEPSEEK_V32_ENCODER)))

    def introduce(tools: Tools) -> str:
        return wording.format(
            tool_schemas="\n".join(json_text.dumps(tool["function"]) for tool in tools),
            dsml_token=DSML,
            thinking_start_token=DEEPSEEK_V32.think_open,
            thinking_end_token=DEEPSEEK_V32.think_close,
        )

    try:
        introduce([])
    except (LookupError, ValueError, AttributeError) as error:
        raise ModelError(f"cannot fill in {_WORDING} of {DEEPSEEK_V32_ENCODER}: {error}") from None
    return partial(_render, introduce)


def _render(
    introduce: Callable[[Tools], str],
    messages: Messages,
    tools: Tools,
    variables: Mapping[str, Any],
) -> str:
    """Renders the prompt. Reasoning is off by default, and kept only after the last user turn."""
    fmt, thinking = DEEPSEEK_V32, bool(variables.get("thinking"))
    last_user = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=-1)
    system = [m["content"] for m in takewhile(lambda m: m["role"] == "system", messages)]
    parts = [_BEGIN, *system[:1], "\n\n" + introduce(tools) if tools else "", *system[1:]]
    # What leads into the assistant's turn waits until later system messages have been written.
    lead = ""
    turns = list(enumerate(messages))[len(system) :]
    for role, group in groupby(turns, lambda turn: turn[1]["role"]):
        run = list(group)
        thinks = thinking and run[-1][0] >= last_user
        cue = fmt.think_open if thinks else fmt.think_close
        if role == "system":
            parts += ["\n\n" if lead else "", *(m["content"] for _, m in run)]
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
    made = calls_of(message)
    calls = DEEPSEEK_V32.before_calls + DEEPSEEK_V32.write_calls(made) if made else ""
    return thought + message["content"] + calls + _END
