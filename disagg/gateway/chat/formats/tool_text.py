"""Writes tools and tool calls as message text, for chat templates without tool support."""

from itertools import groupby

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.base import Call, ReplyFormat
from disagg.gateway.chat.formats.conversation import Message, Messages, Tools, calls_of

_EXAMPLE = Call("FUNCTION", {"TEXT_ARGUMENT": "some text", "OTHER_ARGUMENT": [1, 2]})


def describe_tools(tools: Tools, fmt: ReplyFormat) -> str:
    listed = "\n".join(json_text.dumps(tool["function"]) for tool in tools)
    return (
        "## Tools\n\nCall any of these functions when that helps you to answer. Each is given with "
        f"the JSON Schema of its arguments.\n\n<functions>\n{listed}\n</functions>\n\n"
        f"A reply may make several calls. One looks like this:\n\n{fmt.write_calls([_EXAMPLE])}\n"
    )


def with_tools_described(messages: Messages, tools: Tools, fmt: ReplyFormat) -> list[Message]:
    first, description = messages[0], describe_tools(tools, fmt)
    if first["role"] != "system":
        return [{"role": "system", "content": description}, *messages]
    return [{**first, "content": f"{first['content']}\n\n{description}"}, *messages[1:]]


def with_calls_as_text(messages: Messages, fmt: ReplyFormat) -> list[Message]:
    """Appends tool calls to their message's content, and turns results into user messages."""
    plain = list[Message]()
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in run:
            if calls := calls_of(message):
                content = f"{message['content']}\n{fmt.write_calls(calls)}".lstrip()
                message = {"role": message["role"], "content": content}
            plain.append(message)
    return plain
