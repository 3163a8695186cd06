"""Revisions of a Hugging Face name, and a checkpoint's end tokens."""

import json
import logging

from disagg.common import hub
from disagg.common.settings import ServeConfig


def test_a_hub_name_is_pinned_to_one_commit(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hub, "log", logging.getLogger(__name__))
    caplog.set_level(logging.INFO)
    old, new, repository = "a" * 40, "b" * 40, tmp_path / "models--some--model"
    for commit in (old, new):
        (folder := repository / "snapshots" / commit).mkdir(parents=True)
        for name in ("config.json", "tokenizer_config.json", "model.safetensors"):
            (folder / name).write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    (repository / "refs/next").write_text(new)
    given = dict(download_dir=str(tmp_path), tokenizer="some/model")
    assert hub.pin(ServeConfig("some/model", revision="next", **given))[1].name == new
    config, folder = hub.pin(ServeConfig("some/model", **given))
    assert f"some/model is at commit {old}" in caplog.messages
    (repository / "refs/main").write_text(new)  # as when another program downloads an update
    assert hub.pin(config)[1] == hub.locate_tokenizer(config) == folder and folder.name == old


def test_the_tokenizers_end_counts_where_no_generation_config_names_one(tmp_path):
    added = {"7": {"content": "<text_end>"}, "9": {"content": "<turn_end>"}}
    settings = dict(eos_token="<turn_end>", added_tokens_decoder=added)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 7}}')
    assert hub.end_tokens(tmp_path) == {7, 9}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [8]}')
    assert hub.end_tokens(tmp_path) == {7, 8}
