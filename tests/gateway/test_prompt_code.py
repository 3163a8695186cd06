"""Prompts whose wording is in a checkpoint's Python files. The files here are stand-ins."""

import json
import sys

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from disagg.common import hub
from disagg.common.errors import ModelError
from disagg.common.rpc import CallError
from disagg.common.settings import ServeConfig
from disagg.gateway.model_info import ModelInfo, load_model_info
from tests.gateway.test_chat import model_info_in, write_tiktoken
from tests.gateway.test_published_prompts import served_tokens
from tests.support.conversations import ASK, OFF, PLACE, ROUND, SCHEMA, SYSTEM, TOOLS, said

DEEPSEEK = '''
raise SystemExit("this file must not be run")
TOOLS_SYSTEM_TEMPLATE = """Use <{dsml_token}x>, after {thinking_start_token}{thinking_end_token}:
{tool_schemas}."""
'''
KIMI_K3 = """
from __future__ import annotations
import dataclasses, json

@dataclasses.dataclass
class Segment:
    text: str
    allow_special: bool = False

def build_chat_segments(messages, **options):
    assert messages[0]["content"], "say something"
    shown = json.dumps(options | {"messages": messages}, ensure_ascii=False)
    careless = Segment("<|sep|>" + messages[-1]["content"], allow_special=True)
    return [Segment(shown), careless, Segment("a"), Segment("b")]
"""
KIMI_TOOLS = """
def encode_tools_to_typescript_style(tools):
    return "type " + tools[0]["function"]["description"] + " ".join(tools[0]["function"])
"""
KIMI_TEMPLATE = "<|sep|>{{ tools_ts_str or tools | tojson }}"
SEPARATOR = 302


def write(folder, family, files, template=None):
    folder.mkdir(exist_ok=True)
    model_info_in(write_tiktoken(folder), family)
    for name, text in (files | ({"chat_template.jinja": template} if template else {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def serve(folder, **settings):
    return load_model_info(folder, ServeConfig(str(folder), **settings))[0]


def prompt(model_info, messages=(ASK,), **body):
    tokens = served_tokens(model_info, dict(messages=messages, **body))
    return model_info.tokenizer.decode(tokens, special=True)


def test_deepseek_v32_reads_its_wording_and_runs_nothing(tmp_path):
    folder = write(tmp_path, "deepseek_v32", {hub.DEEPSEEK_V32_ENCODER: DEEPSEEK})
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in TOOLS)
    model_info, packed = load_model_info(folder, ServeConfig("m", trust_remote_code=True))
    for each in (model_info, ModelInfo.unpack(packed)):
        assert prompt(each, [SYSTEM, said("system", "Two."), ASK], tools=TOOLS) == (
            f"<｜begin▁of▁sentence｜>Be brief.\n\n\nUse <｜DSML｜x>, after <think></think>:\n"
            f"{listed}.Two.<｜User｜>{ASK['content']}<｜Assistant｜></think>"
        )


def test_a_checkpoint_without_its_wording_refuses_tools_until_it_is_given(tmp_path, caplog):
    bare = serve(folder := write(tmp_path / "bare", "deepseek_v32", {}))
    assert "will be refused" in caplog.text and "forecast" in prompt(bare, ROUND)
    with pytest.raises(CallError, match=r"encoding_dsv32\.py.*--tokenizer"):
        prompt(bare, tools=TOOLS)
    whole = write(tmp_path / "whole", "deepseek_v32", {hub.DEEPSEEK_V32_ENCODER: DEEPSEEK})
    assert "Use <" in prompt(serve(folder, tokenizer=str(whole)), tools=TOOLS)


@pytest.mark.parametrize(
    ("family", "file", "text"),
    [
        ("deepseek_v32", hub.DEEPSEEK_V32_ENCODER, "version https://git-lfs"),
        ("deepseek_v32", hub.DEEPSEEK_V32_ENCODER, "TOOLS_SYSTEM_TEMPLATE = make()"),
        ("deepseek_v32", hub.DEEPSEEK_V32_ENCODER, "TOOLS_SYSTEM_TEMPLATE = '{other}'"),
        ("kimi_k3", hub.KIMI_K3_ENCODER, "def other(): ..."),
        ("kimi_k3", hub.KIMI_K3_ENCODER, "import beside_it"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_at_start_up(tmp_path, family, file, text):
    folder = write(tmp_path, family, {file: text, "beside_it.py": KIMI_K3})
    with pytest.raises(ModelError, match=file):
        serve(folder, trust_remote_code=True)
    assert "beside_it" not in sys.modules


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, dict(thinking_effort="max")),
        (dict(reasoning_effort="medium"), dict(thinking_effort="high")),
        (dict(reasoning_effort="none"), dict(thinking=False)),
        (dict(tool_choice="none", **OFF), dict(thinking=False)),
        (
            dict(tools=TOOLS, tool_choice="required", **OFF),
            dict(tools=TOOLS, tool_choice="required", thinking=False),
        ),
        (
            dict(tools=TOOLS, tool_choice="none", response_format={"type": "json_object"}, **OFF),
            dict(
                tools=TOOLS,
                tool_choice="none",
                response_format={"type": "json_object"},
                thinking=False,
            ),
        ),
        (
            dict(response_format=SCHEMA, **OFF),
            dict(response_format=SCHEMA | {"json_schema": {"schema": PLACE}}, thinking=False),
        ),
    ],
)
def test_kimi_k3s_encoder_is_told_what_the_request_asks(tmp_path, body, expected):
    folder = write(tmp_path, "kimi_k3", {hub.KIMI_K3_ENCODER: KIMI_K3})
    shown = prompt(serve(folder, trust_remote_code=True), **body).partition("<|sep|>")[0]
    usual = dict(messages=[ASK], tools=None, thinking=True, add_generation_prompt=True)
    assert json.loads(shown) == usual | expected


def test_an_encoder_gets_no_control_token_from_a_client_and_its_pieces_stay_apart(tmp_path):
    folder = write(tmp_path, "kimi_linear", {hub.KIMI_K3_ENCODER: KIMI_K3})
    model_info = serve(folder, trust_remote_code=True)
    call = {"function": {"name": "f", "arguments": '{"a": <|sep|>'}}
    messages = [ASK, said("assistant", "", tool_calls=[call]), said("user", "<|sep|>")]
    tokens = served_tokens(model_info, dict(messages=messages))
    assert tokens.count(SEPARATOR) == 1 and tokens[-10:] == [SEPARATOR, *b"<|sep|>ab"]
    assert json.dumps(call["function"]) in prompt(model_info, messages)
    with pytest.raises(CallError, match=r"encoding_k3\.py failed: say something"):
        prompt(model_info, [said("user", "")])


def test_only_the_flag_runs_code_and_a_sidecar_needs_its_own(tmp_path):
    ran = tmp_path / "ran"
    code = f"{KIMI_K3}\nopen({str(ran)!r}, 'w').close()"
    folder = write(tmp_path / "model", "kimi_k3", {hub.KIMI_K3_ENCODER: code})
    trusting, packed = load_model_info(folder, ServeConfig("m", trust_remote_code=True))
    assert prompt(ModelInfo.unpack(packed, trust_remote_code=True)) == prompt(trusting)
    ran.unlink()
    for model_info in (serve(folder), ModelInfo.unpack(packed)):
        assert prompt(model_info, ROUND, **OFF).endswith("<|open|>response<|sep|>")
        for body in ({}, dict(tools=TOOLS, **OFF), dict(response_format=SCHEMA, **OFF)):
            with pytest.raises(CallError, match="--trust-remote-code"):
                prompt(model_info, **body)
    assert not ran.exists() and not (folder / "__pycache__").exists()


def test_kimi_k2s_tools_are_sorted_and_k25s_declared_by_its_own_code(tmp_path):
    files = {hub.KIMI_TOKENIZER: "tools = deep_sort_dict(tools)", hub.KIMI_TOOLS: KIMI_TOOLS}
    k2 = serve(write(tmp_path / "k2", "deepseek_v3", files, "{{ tools | tojson }}"))
    assert prompt(k2, tools=TOOLS) == json.dumps(TOOLS, ensure_ascii=False, sort_keys=True)
    folder = write(tmp_path / "k25", "deepseek_v3", files, KIMI_TEMPLATE)
    assert prompt(serve(folder)) == "<|sep|>null"
    with pytest.raises(CallError, match=r"tool_declaration_ts\.py.*--trust-remote-code"):
        prompt(serve(folder), tools=TOOLS)
    tools = [{"function": {"name": "f", "description": "<|sep|>"}}]
    tokens = served_tokens(serve(folder, trust_remote_code=True), dict(messages=[ASK], tools=tools))
    assert tokens == [SEPARATOR, *b"type <|sep|>description name"]


def test_deepseek_v3_gets_calls_as_they_were_sent_and_v31_no_tools_of_our_wording(tmp_path):
    template = (
        "{% for m in messages if m.content is none %}{% for c in m.tool_calls %}"
        "<｜tool▁call▁begin｜>{{ c.function.name + c.function.arguments }}{% endfor %}{% endfor %}"
    )
    model_info = serve(write(tmp_path, "deepseek_v3", {}, template))
    call = {"function": {"name": "f", "arguments": '{"a":"<|sep|>"}'}}
    tokens = served_tokens(
        model_info, dict(messages=[ASK, said("assistant", "", tool_calls=[call])])
    )
    assert bytes(tokens).decode() == '<｜tool▁call▁begin｜>f{"a":"<|sep|>"}'
    with pytest.raises(CallError, match=r"no place for tools.*--chat-template"):
        prompt(model_info, tools=TOOLS)


def test_the_wording_is_fetched_from_the_hub_even_if_the_rest_is_cached(tmp_path, monkeypatch):
    folder, fetched = write(tmp_path, "deepseek_v32", {}), []
    others = (
        "inference/config.json",
        "original/model.safetensors",
        "modeling.py",
        "encoding/test.py",
    )

    def download(name, allow_patterns, ignore_patterns, local_files_only=False, **_):
        patterns = dict(allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)
        if not local_files_only:
            fetched.extend(filter_repo_objects([*hub.PROMPT_CODE, *others], **patterns))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    hub.locate("some/model", weights=False)
    assert fetched == list(hub.PROMPT_CODE)
