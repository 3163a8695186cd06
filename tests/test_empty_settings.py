"""Empty values, and a watched file whose save failed."""

import asyncio
import logging
from functools import partial
from types import SimpleNamespace

import pytest

from disagg.common.errors import ConfigError
from disagg.common.settings import GatewayConfig, ServeConfig
from disagg.gateway.api.authentication import Authentication
from disagg.gateway.chat.formats.conversation import ChatError
from disagg.gateway.chat.renderer import renderer_for
from disagg.launcher import config_watch


@pytest.mark.parametrize("value", ["", " "])
def test_an_empty_value_is_named(monkeypatch, tmp_path, value):
    for name in ("api_key_file", "chat_template", "host", "ray_address", "revision"):
        with pytest.raises(ConfigError, match=f"--{name.replace('_', '-')} is empty"):
            ServeConfig("model", **{name: value})
    (file := tmp_path / "serve.yaml").write_text(f"api_key: {value}\n")
    with pytest.raises(ConfigError, match="line 1: api_key is empty"):
        ServeConfig.load(file, {"model": "model"})
    monkeypatch.setenv("DISAGG_API_KEY", value)
    with pytest.raises(ConfigError, match="DISAGG_API_KEY is empty"):
        Authentication.read(GatewayConfig())
    assert not Authentication.read(GatewayConfig(api_key="key")).api.accepts("")


@pytest.mark.parametrize("text", ["", "\n"])
def test_an_empty_chat_template_is_named(tmp_path, text):
    (file := tmp_path / "chat_template.jinja").write_text(text)
    with pytest.raises(ConfigError, match="the chat template is empty"):
        renderer_for("llama", tmp_path, str(file))
    checkpoints_own = renderer_for("llama", tmp_path, None)
    with pytest.raises(ChatError, match="the chat template is empty"):
        checkpoints_own([{"role": "user", "content": "Hello"}])


def test_a_failed_save_resizes_nothing(tmp_path, monkeypatch, caplog):
    whole = "prefill: 2\ndecode: 16\n"
    # What each poll finds: an emptied file, one cut at a line, one caught in mid-write, an edit.
    polls = ["", "", "prefill: 2\n", "prefill: 2\n", whole[:-2], whole, whole]
    polls += ["prefill: 2\ndecode: 3\n"] * 3
    (file := tmp_path / "serve.yaml").write_text(whole)
    reread, scaled = partial(ServeConfig.load, file, {"model": "model"}), []

    async def next_poll(_):
        file.write_text(polls.pop(0))

    async def command(_, request):
        scaled.append(str(request).strip())

    monkeypatch.setattr(config_watch, "asyncio", SimpleNamespace(sleep=next_poll))
    monkeypatch.setattr(config_watch, "log", logging.getLogger(__name__))
    fleet = SimpleNamespace(command=command)
    with pytest.raises(IndexError):
        asyncio.run(config_watch.resize_with_the_file(fleet, reread(), file, reread))
    assert scaled == ["decode: 3"]
    assert [line.partition(".yaml ")[2] for line in caplog.messages] == [
        "is empty",
        "no longer sets decode",
    ]
