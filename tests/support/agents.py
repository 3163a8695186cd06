"""A scripted model for tests of agents: it reasons, calls a tool, and answers from the result."""

import contextlib
import functools

from disagg.gateway import core
from disagg.gateway.chat import formats
from tests.support.fleet import local_fleet
from tests.support.tokenizer import with_end_token

TEMPLATE = (
    "{% for t in tools or () %}<tool>{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or () %}<tool_call>{{ c.function.name }}"
    "{% for key, value in c.function.arguments.items() %}"
    "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>"
    "{% endfor %}</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ '<think>' if enable_thinking }}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(name, **arguments):
    pairs = (f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in arguments.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def agent_model(checkpoint, folder, **config):
    checkpoint = functools.partial(checkpoint, **config)
    return with_end_token(checkpoint, folder, "llama", filter(None, formats.GLM.markers), TEMPLATE)


def weather_agent(prompt):
    """Calls `weather` for Oslo, and then repeats its result."""
    thought = "Hm.</think>" if prompt.endswith("<think>") else ""
    if "</tool_call><tool>" not in prompt:
        return thought + "Checking." + call("weather", city="Oslo")
    return thought + "It is " + prompt.rpartition("<tool>")[2].partition("<")[0]


class ScriptedModel:
    """Replies with `reply(prompt)`, and keeps the prompts. One request may run at a time."""

    def __init__(self, fleet, reply, monkeypatch):
        self.fleet, self.reply, self.prompts = fleet, reply, []
        self.url = fleet.gateway.http_url
        tokenizer, completion = fleet.gateway.core.model_info.tokenizer, core.Completion

        def scripted_completion(request, job, *rest):
            self.prompts.append(tokenizer.decode(list(job.tokens), special=True))
            fleet.script(self.reply(self.prompts[-1]))
            return completion(request, job, *rest)

        monkeypatch.setattr(core, "Completion", scripted_completion)

    def says(self, text):
        self.reply = lambda prompt: text


@contextlib.asynccontextmanager
async def scripted_model(folder, monkeypatch, **settings):
    async with local_fleet(folder, **settings) as fleet:
        yield ScriptedModel(fleet, weather_agent, monkeypatch)
