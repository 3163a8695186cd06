"""Agents' own libraries complete a streamed tool loop, with their default settings."""

import json

import anthropic
import openai
import pydantic_ai

from tests.support.agents import CITY, agent_model, call, scripted_model
from tests.support.fleet import on_a_loop

QUESTION = {"role": "user", "content": "Rain?"}
HISTORY = "<user>Rain?<assistant>{}Checking." + call("weather", city="Oslo") + "<tool>wet in Oslo"


def weather(city: str) -> str:
    return f"wet in {city}"


async def openai_chat(url):
    tools, messages = (
        [dict(type="function", function=dict(name="weather", parameters=CITY))],
        [QUESTION],
    )
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key") as client:
        for _ in range(2):
            request = dict(model="tiny", messages=messages, tools=tools, reasoning_effort="low")
            async with client.chat.completions.stream(**request) as stream:
                message = (await stream.get_final_completion()).choices[0].message
            messages.append(message)
            for use in message.tool_calls or ():
                result = weather(**json.loads(use.function.arguments))
                messages.append(dict(role="tool", tool_call_id=use.id, content=result))
    return message.content


async def openai_responses(url):
    tools, items = [dict(type="function", name="weather", parameters=CITY)], [QUESTION]
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key") as client:
        for _ in range(2):
            request = dict(model="tiny", input=items, tools=tools, reasoning={"effort": "low"})
            async with client.responses.stream(**request) as stream:
                response = await stream.get_final_response()
            items += response.output
            for use in (item for item in response.output if item.type == "function_call"):
                result = weather(**json.loads(use.arguments))
                items.append(dict(type="function_call_output", call_id=use.call_id, output=result))
    return response.output_text


async def anthropic_messages(url):
    messages, request = (
        [QUESTION],
        dict(model="tiny", max_tokens=32000, thinking={"type": "adaptive"}),
    )
    request["tools"] = [dict(name="weather", input_schema=CITY)]
    async with anthropic.AsyncAnthropic(base_url=url, api_key="key") as client:
        for _ in range(2):
            async with client.messages.stream(**request, messages=messages) as stream:
                message = await stream.get_final_message()
            results = [
                dict(type="tool_result", tool_use_id=use.id, content=weather(**use.input))
                for use in message.content
                if use.type == "tool_use"
            ]
            messages += (
                dict(role="assistant", content=message.content),
                dict(role="user", content=results),
            )
    return message.content[-1].text


async def pydantic_agent(model):
    """Its providers read the address and the key from the environment."""
    agent = pydantic_ai.Agent(model, tools=[weather])
    async with agent, agent.run_stream_events(QUESTION["content"]) as events:
        *_, last = [event async for event in events]
    return last.result.output


@on_a_loop
async def test_each_library_completes_a_streamed_tool_loop(checkpoint, tmp_path, monkeypatch):
    folder = agent_model(checkpoint, tmp_path)
    async with scripted_model(folder, monkeypatch, api_key=("key",)) as model:
        for loop in (openai_chat, openai_responses, anthropic_messages):
            assert await loop(model.url) == "It is wet in Oslo"
        for provider, url in (("OPENAI", f"{model.url}/v1"), ("ANTHROPIC", model.url)):
            monkeypatch.setenv(f"{provider}_BASE_URL", url)
            monkeypatch.setenv(f"{provider}_API_KEY", "key")
        for name in ("openai:tiny", "openai-chat:tiny", "anthropic:tiny"):
            assert await pydantic_agent(name) == "It is wet in Oslo"
    # Whatever the API, the model sees the same conversation, with its own reasoning.
    thinking = f"<tool>weather{HISTORY.format('<think>Hm.</think>')}<assistant><think>"
    plain = f"<tool>weather{HISTORY.format('')}<assistant>"
    assert model.prompts[1::2] == [thinking] * 3 + [plain] * 3
