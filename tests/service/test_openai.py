"""Trained weights, against transformers and through OpenAI's client."""

import json

import jsonschema
import openai
import pytest
import transformers

from disagg.common import hub
from tests.support.service import serving

pytestmark = pytest.mark.slow

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
        "mood": {"enum": ["glad", "sad"]},
    },
    "required": ["name", "age", "hobbies", "mood"],
    "additionalProperties": False,
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}


@pytest.fixture(scope="module")
def service(smollm2):
    with serving(smollm2, "--device", "cpu") as service:
        yield service


@pytest.fixture
def chat(smollm2, service):
    client = openai.OpenAI(base_url=f"http://{service.http_address}/v1", api_key="none")
    return lambda messages, **options: client.chat.completions.create(
        model=smollm2, messages=messages, seed=0, **options
    )


def test_smollm2_says_what_transformers_says(smollm2, service):
    folder = hub.locate(smollm2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    questions = [
        "What is the capital of France?",
        "Write 你好 and an emoji.",
        "Count: " + "one two " * 300,
    ]
    for prompt in [*([{"role": "user", "content": q}] for q in questions), "Once upon a time"]:
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_tensors="pt"
            )
        length = inputs["input_ids"].shape[1]
        expected = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, length:]
        completion = service.client.generate(prompt, temperature=0, max_tokens=40)
        assert completion.token_ids == expected.tolist()
        assert completion.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert completion.usage.transferred_tokens == length


def test_fifty_sampled_replies_are_valid(chat):
    reply = chat(
        [{"role": "user", "content": "Describe a made-up person in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON}},
        n=56,
        temperature=1,
        max_tokens=120,
    )
    ended = [c.message.content for c in reply.choices if c.finish_reason == "stop"]
    print(f"{len(ended)} of {len(reply.choices)} ended normally")
    assert len(set(ended)) >= 50
    for text in ended:
        jsonschema.validate(json.loads(text), PERSON)


def test_a_forced_call_and_its_follow_up(chat):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = dict(tools=[{"type": "function", "function": WEATHER}], temperature=0, max_tokens=60)
    forced = {"type": "function", "function": {"name": "get_weather"}}
    (choice,) = chat(messages, tool_choice=forced, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
    (answer,) = chat([*messages, choice.message, result], **options).choices
    assert "23" in answer.message.content and answer.finish_reason == "stop"
