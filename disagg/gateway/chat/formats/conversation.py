"""Chat messages as templates expect them: dictionaries in OpenAI's format."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count, groupby
from json import JSONDecodeError
from typing import Any

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.base import Call
from disagg.tokenizer.tokenizer import Piece

Message = Mapping[str, Any]
Messages = Sequence[Message]
Tools = Sequence[Mapping[str, Any]]
Render = Callable[[Messages, Tools, Mapping[str, Any]], str | list[Piece]]  # the third: variables


class ChatError(Exception):
    """This conversation cannot be rendered."""


class Arguments(dict[str, Any]):
    """Tool-call arguments. Most templates use them as a mapping, and some as a JSON string."""

    text = ""  # as the client sent them, if they are a JSON object
    broken = ""  # as the client sent them, if they are not JSON at all

    @classmethod
    def parse(cls, text: str) -> "Arguments":
        """A malformed call stays in a client's history, so it must not be refused."""
        if (stripped := text.strip()) in ("", "null"):
            return cls()
        try:
            arguments = cls(json_text.loads_object(text))
            arguments.text = text
        except ValueError as error:
            arguments = cls(malformed_arguments=stripped)
            arguments.broken = text if isinstance(error, JSONDecodeError) else ""
        return arguments

    def __str__(self) -> str:
        return self.text or json_text.dumps(self)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


def calls_of(message: Message) -> list[Call]:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [Call(function["name"], function["arguments"]) for function in functions]


def with_results_in_order(messages: Messages) -> list[Message]:
    """Sorts tool results into the order of their calls. Most formats match them by position,
    and clients send results as they finish."""
    ordered, places = list[Message](), dict[str, int]()
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if not is_result:
            places = {call["id"]: n for n, call in enumerate(run[-1].get("tool_calls", ()))}
        elif all(result.get("tool_call_id") in places for result in run):
            run.sort(key=lambda result: places[result["tool_call_id"]])
        ordered += run
    return ordered


def with_one_call_each(messages: Messages) -> list[Message]:
    """Gives each call a message of its own, before its result. Llama 3's template takes no more."""
    split, waiting = list[Message](), deque[Message]()
    for message in messages:
        if message["role"] != "tool":
            split += waiting
            calls = message.get("tool_calls", ())
            later = ({"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:])
            waiting = deque(later)
            split.append({**message, "tool_calls": calls[:1]} if calls else message)
            continue
        if waiting and split[-1]["role"] == "tool":
            split.append(waiting.popleft())
        split.append(message)
    return [*split, *waiting]


def with_later_system_as_user(messages: Messages) -> list[Message]:
    """For a template that refuses or drops a system message which is not the first message."""
    later = ({**m, "role": "user"} if m["role"] == "system" else m for m in messages[1:])
    return [*messages[:1], *later]


def with_null_content(messages: Messages) -> list[Message]:
    """For DeepSeek-V3's template, which writes the calls only of a message without content."""
    return [{**m, "content": m["content"] or None} if "tool_calls" in m else m for m in messages]


def with_numbered_calls(messages: Messages) -> list[Message]:
    """Rewrites tool-call ids as functions.NAME:N. Kimi-K2 reads and writes tool names in ids."""
    renamed, ids, numbers = list[Message](), dict[str, str](), count()
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            ids[call["id"]] = f"functions.{call['function']['name']}:{next(numbers)}"
            calls.append(call | {"id": ids[call["id"]]})
        if calls:
            message = {**message, "tool_calls": calls}
        elif message.get("tool_call_id") in ids:
            message = {**message, "tool_call_id": ids[message["tool_call_id"]]}
        renamed.append(message)
    return renamed
