"""Compares prompts with those that a publisher's own template or encoder writes.

Those files are not ours to ship. CHECKPOINTS names a folder of model folders, which need no
weights. Their prompt encoders are run.
"""

import copy
import json
import os
import re
import runpy
from functools import cache
from pathlib import Path

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from disagg.common import hub
from disagg.gateway.api.openai.requests import ChatRequest
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.validation import Limits, make_job
from disagg.tokenizer.tokenizer import Piece
from tests.support.conversations import CONVERSATIONS

FOLDERS = sorted(Path(root).iterdir()) if (root := os.environ.get("CHECKPOINTS")) else []


@cache
def model_info_of(folder):
    return ModelInfo.read(folder, "model", trust_remote_code=True)


def served_tokens(model_info, body):
    (request,) = ChatRequest.parse(json.dumps(body | {"model": "model"}).encode(), ("model",))[0]
    return list(make_job(request, model_info, Limits(1 << 20, 1 << 20)).tokens)


def by_kimi_k3(folder, body, variables):
    options = {key: body[key] for key in ("tools", "tool_choice", "response_format") if key in body}
    segments = runpy.run_path(folder / hub.KIMI_K3_ENCODER)["build_chat_segments"](
        body["messages"],
        thinking=variables.get("thinking", True),
        thinking_effort=body.get("reasoning_effort", "max"),
        **options,
    )
    return [Piece(segment.text, segment.allow_special) for segment in segments]


def by_deepseek_v32(folder, body, variables):
    messages = [m | {"reasoning": m.get("reasoning_content")} for m in body["messages"]]
    if "tools" in body:
        messages = messages if messages[0]["role"] == "system" else [{"role": "system"}, *messages]
        messages[0]["tools"] = body["tools"]
    encode = runpy.run_path(folder / hub.DEEPSEEK_V32_ENCODER)["encode_messages"]
    return encode(messages, "thinking" if variables.get("thinking") else "chat")


def by_template(folder, body, variables):
    settings, tools = hub.read_json(folder / "tokenizer_config.json"), body.get("tools")
    file = folder / "chat_template.jinja"
    source = file.read_text() if file.exists() else settings["chat_template"]
    for name in ("bos_token", "eos_token"):
        token = settings.get(name) or ""
        variables[name] = token["content"] if isinstance(token, dict) else token
    if (file := folder / hub.KIMI_TOKENIZER).exists() and "deep_sort_dict" in file.read_text():
        tools = json.loads(json.dumps(tools, sort_keys=True))
    if tools and (file := folder / hub.KIMI_TOOLS).exists():
        variables["tools_ts_str"] = runpy.run_path(file)["encode_tools_to_typescript_style"](tools)
    if "<｜tool▁sep｜>" not in source:  # DeepSeek's take calls as the API has them
        for message in body["messages"]:
            message["content"] = message["content"] or ""
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    if "reasoning_effort" in body:
        variables["reasoning_effort"] = effort = body["reasoning_effort"]
        if "reasoning_effort" in source and not re.search(rf"(?i)\b{effort}\b", source):
            pytest.skip("the template does not know this effort, so it gets the nearest")
    options = dict(tools=tools, chat_template=source, add_generation_prompt=True, **variables)
    return render_jinja_template([body["messages"]], **options)[0][0]


@pytest.mark.skipif(not FOLDERS, reason="CHECKPOINTS names no folder of publishers' files")
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", CONVERSATIONS if FOLDERS else [""])
def test_the_prompt_is_the_publishers(folder, name):
    model_info, body = model_info_of(folder), CONVERSATIONS[name]
    encoders = {hub.KIMI_K3_ENCODER: by_kimi_k3, hub.DEEPSEEK_V32_ENCODER: by_deepseek_v32}
    publisher = next((by for file, by in encoders.items() if (folder / file).exists()), by_template)
    try:
        theirs = publisher(folder, copy.deepcopy(body), dict(body.get("chat_template_kwargs", {})))
    except TemplateError as error:
        pytest.skip(f"the template refuses it: {error}")
    if "tools" in body and isinstance(theirs, str) and "tides" not in theirs:
        # The template has no place for tools. What it does write is compared.
        body = {key: value for key, value in body.items() if key not in ("tools", "tool_choice")}
    tokenizer, ours = model_info.tokenizer, served_tokens(model_info, body)
    if isinstance(theirs, str):  # as text, since a client's control tokens are not ours
        assert tokenizer.decode(ours, special=True) == theirs
    else:
        assert ours == tokenizer.encode_pieces(theirs).ids
