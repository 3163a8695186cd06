"""Tools in plain words, for a template that has no place for them."""

from itertools import groupby

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.base import Call, ReplyFormat
from disagg.gateway.chat.formats.conversation import Message, Messages, Tools, calls_of

_EXAMPLE = Call("FUNCTION", {"TEXT_ARGUMENT": "some text", "OTHER_ARGUMENT": [1, 2]})


def describe_tools(tools: Tools, form: ReplyFormat) -> str:
    listed = "\n".join(json_text.dumps(tool["function"]) for tool in tools)
    return (
        "## Tools\n\nCall any of these functions when that helps you to answer. Each is given with "
        f"the JSON Schema of its arguments.\n\n<functions>\n{listed}\n</functions>\n\n"
        f"A reply may make several calls. One looks like this:\n\n{form.write_calls([_EXAMPLE])}\n"
    )


def with_tools_described(messages: Messages, tools: Tools, form: ReplyFormat) -> list[Message]:
    first, description = messages[0], describe_tools(tools, form)
    if first["role"] != "system":
        return [{"role": "system", "content": description}, *messages]
    return [{**first, "content": f"{first['content']}\n\n{description}"}, *messages[1:]]


def with_calls_as_text(messages: Messages, form: ReplyFormat) -> list[Message]:
    """Calls join their message's content, and their results become a user's message."""
    plain = list[Message]()
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in run:
            if calls := calls_of(message):
                content = f"{message['content']}\n{form.write_calls(calls)}".lstrip()
                message = {"role": message["role"], "content": content}
            plain.append(message)
    return plain
