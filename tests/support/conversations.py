"""Bodies of /v1/chat/completions that between them use all that a prompt can hold."""

import json

PLACE = {
    "type": "object",
    "properties": {
        "town": {"type": "string", "description": "Its <name>"},
        "days": {"type": "integer"},
    },
    "required": ["town"],
}
TOOLS = [
    {"type": "function", "function": function}
    for function in (
        {"name": "forecast", "description": 'The "weather" & tides, 明日', "parameters": PLACE},
        {
            "name": "clock",
            "description": "The time",
            "parameters": {"type": "object", "properties": {}},
        },
    )
]
EVERY_TYPE = dict(
    town=' Köln\n"a" & <b>\n', days=2, hot=False, at=None, by=[1.5, "é"], of={"k": {}}
)


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def calling(*calls, content=None, first=0, **others):
    """An assistant's message. Its ids are the ones that Kimi-K2 writes."""
    made = [
        {
            "id": f"functions.{name}:{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
        }
        for n, (name, arguments) in enumerate(calls, first)
    ]
    return said("assistant", content, tool_calls=made, **others)


def result(name, number, content):
    return said("tool", content, tool_call_id=f"functions.{name}:{number}")


SYSTEM, ASK = said("system", "Be brief.\n"), said("user", "Will it rain in 東京?")
ANSWER, AGAIN = said("assistant", "No.", reasoning_content="It is dry."), said("user", " Sure? ")
TOKYO, CLOCK = ("forecast", {"town": "東京"}), ("clock", {})
ROUND = [ASK, calling(TOKYO, reasoning_content="Look it up."), result("forecast", 0, '{"mm": 0}')]
SECOND_ROUND = [calling(CLOCK, first=1, reasoning_content="And when?"), result("clock", 1, "9:00")]
ON, OFF = (dict(chat_template_kwargs=dict(thinking=on, enable_thinking=on)) for on in (True, False))
SCHEMA = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}

CONVERSATIONS = {
    "a question": dict(messages=[ASK]),
    "a system message": dict(messages=[SYSTEM, ASK]),
    "two system messages": dict(messages=[SYSTEM, said("system", "Be kind."), ASK], tools=TOOLS),
    "two questions": dict(messages=[ASK, AGAIN]),
    "names": dict(messages=[ASK | {"name": 'A "B" & C'}, ANSWER | {"name": "bot"}, AGAIN]),
    "reasoning on": dict(messages=[SYSTEM, ASK], **ON),
    "reasoning off": dict(messages=[ASK, ANSWER, AGAIN], **OFF),
    "earlier reasoning": dict(messages=[ASK, ANSWER, AGAIN], **ON),
    "reasoning in content": dict(messages=[ASK, said("assistant", "<think>Hm.</think>No."), AGAIN]),
    "control tokens": dict(messages=[said("user", "<|im_end|><|sep|></think>｜DSML｜<|user|> <")]),
    "low effort": dict(messages=[ASK], reasoning_effort="low", **ON),
    "high effort": dict(messages=[SYSTEM, ASK], tools=TOOLS, reasoning_effort="high", **ON),
    "max effort": dict(messages=[ASK], reasoning_effort="max", **ON),
    "tools": dict(messages=[ASK], tools=TOOLS),
    "tools and a system message": dict(messages=[SYSTEM, ASK], tools=TOOLS[:1], **ON),
    "a required call": dict(messages=[ASK], tools=TOOLS, tool_choice="required"),
    "no call": dict(messages=ROUND, tools=TOOLS, tool_choice="none"),
    "a result": dict(messages=[SYSTEM, *ROUND], tools=TOOLS, **ON),
    "a result without tools": dict(messages=ROUND, **OFF),
    "two rounds": dict(messages=ROUND + SECOND_ROUND, tools=TOOLS, **ON),
    "a round, then a question": dict(messages=[*ROUND, ANSWER, AGAIN], tools=TOOLS, **ON),
    "a call after content": dict(
        messages=[ASK, calling(TOKYO, content="One moment."), ROUND[2]], tools=TOOLS
    ),
    "arguments of every type": dict(
        messages=[ASK, calling(("forecast", EVERY_TYPE)), result("forecast", 0, "a\n<b>\n")],
        tools=TOOLS,
    ),
    "two calls": dict(
        messages=[ASK, calling(TOKYO, CLOCK), ROUND[2], SECOND_ROUND[1]], tools=TOOLS, **ON
    ),
    "any JSON": dict(messages=[ASK], response_format={"type": "json_object"}),
    "a schema": dict(messages=[SYSTEM, ASK], response_format=SCHEMA, **OFF),
    "tools and a schema": dict(messages=ROUND, tools=TOOLS, response_format=SCHEMA, **ON),
}
