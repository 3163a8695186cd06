"""Keeps a client's text from becoming control tokens, and leaves a final message open."""

import secrets
from typing import Any

from disagg.gateway.chat.formats.base import ReplyFormat
from disagg.gateway.chat.formats.conversation import Arguments, ChatError, Message
from disagg.tokenizer.control_tokens import ControlTokens
from disagg.tokenizer.tokenizer import Piece

# Appended to the message that is to be continued. The prompt is cut there.
CUT = secrets.token_hex(16)


def escaped(value: Any, control: ControlTokens) -> Any:
    """A copy of JSON data with every string escaped, keys too."""
    if isinstance(value, str):
        return control.escape(value)
    if isinstance(value, dict):
        copy = type(value)((control.escape(k), escaped(v, control)) for k, v in value.items())
        if isinstance(value, Arguments):
            vars(copy).update(escaped(vars(value), control))
        return copy
    return [escaped(item, control) for item in value] if isinstance(value, list) else value


def escaped_message(
    message: Message, control: ControlTokens, fmt: ReplyFormat, is_parsed: bool
) -> dict[str, Any]:
    """Escapes a message, but for the markers of reasoning that an assistant has in its content.

    Templates look for those. A reply that is not parsed lacks the first, if the prompt had it."""
    safe: dict[str, Any] = escaped(message, control)
    if message["role"] == "assistant" and "reasoning_content" not in message:
        thought, close, answer = message["content"].partition(fmt.think_close)
        space, opening, rest = thought.partition(fmt.think_open)
        if close and opening and not space.strip():
            safe["content"] = (
                space + opening + control.escape(rest) + close + control.escape(answer)
            )
        elif close and not is_parsed:
            safe["content"] = control.escape(thought) + close + control.escape(answer)
    return safe


def unfinished_reasoning(message: Message, fmt: ReplyFormat) -> str | None:
    """The reasoning of a final message that has not reached its answer, or else None."""
    content = str(message["content"]).lstrip()
    if content.startswith(fmt.think_open) and fmt.think_close not in content:
        return content.removeprefix(fmt.think_open)
    return None if message["content"] else message.get("reasoning_content")


def before_cut(pieces: list[Piece]) -> list[Piece]:
    for n, (text, control) in enumerate(pieces):
        if CUT in text:
            return [*pieces[:n], Piece(text.partition(CUT)[0], control)]
    raise ChatError("the chat template leaves out the final message, so it cannot be continued")
