"""Model info as a sidecar receives it."""

from pathlib import Path
from typing import get_args

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from disagg.common.errors import DisaggError
from disagg.common.overlay import with_overrides
from disagg.common.settings import ServeConfig, ToolCallParser
from disagg.gateway.chat import formats
from disagg.gateway.model_info import ModelInfo, load_model_info, pack_model_files

TEXT = "the cat sat on the mat, 猫 and the #version of the hat " * 4


@pytest.mark.parametrize("spaces", [False, True], ids=["byte level", "spaces within tokens"])
def test_packed_model_info_tokenizes_as_its_folder_does(tmp_path, spaces):
    tokenizer = Tokenizer(models.BPE())
    if not spaces:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=50, show_progress=False))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "llama", "eos_token_id": 3}')
    packed = pack_model_files(tmp_path, "tiny")
    model_info, expected = ModelInfo.unpack(packed), tokenizer.encode(TEXT).ids
    assert model_info.tokenizer.encode(TEXT, True).ids == expected and len(expected) < len(TEXT) / 2
    assert (model_info.name, model_info.end_tokens) == ("tiny", {3})
    assert (b'"merges":[[' in packed.files["tokenizer.json"]) == spaces
    assert (
        pack_model_files(tmp_path, "tiny").digest
        == packed.digest
        != pack_model_files(tmp_path, "b").digest
    )


@pytest.fixture
def served(tmp_path):
    """served(**settings) gives the model info, as a sidecar gets it."""
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 20}')
    (tmp_path / "chat_template.jinja").write_text("{{ tone }}, {{ enable_thinking }}")

    def load(**settings):
        return ModelInfo.unpack(load_model_info(tmp_path, ServeConfig("m", **settings))[1])

    return load


def test_sampling_defaults_follow_the_settings(served, tmp_path):
    def defaults(**settings):
        info = served(**settings)
        return info.sampling_defaults.temperature, info.sampling_defaults.top_k, info.max_new_tokens

    (other := tmp_path / "other").mkdir()
    (other / "generation_config.json").write_text('{"top_k": 3, "max_new_tokens": 7, "x": 1}')
    assert defaults() == (0.5, 20, None)
    assert defaults(override_generation_config={"top_k": -1}) == (0.5, 0, None)
    assert defaults(generation_config="vllm") == (1, 0, None)
    assert defaults(generation_config=str(other)) == (1, 3, 7)


def test_names_parsers_and_template_variables_follow_the_settings(served):
    assert (served().names, served().render_chat.may_think) == (("m",), False)
    info = served(
        served_model_name=["a", "b", "a"],
        tool_call_parser="kimi_k2",
        reasoning_parser="kimi_k2",
        default_chat_template_kwargs={"tone": "dry", "thinking": False},
    )
    render = info.render_chat
    assert (info.names, render.fmt, render.may_think) == (("a", "b"), formats.KIMI_K2, True)
    assert render.defaults == {"tone": "dry", "thinking": False}
    named = [name for name in get_args(ToolCallParser) if name not in ("auto", "hermes")]
    assert formats.QWEN3 not in [served(tool_call_parser=name).render_chat.fmt for name in named]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(override_generation_config={"do_sample": True}), "takes temperature.*not do_sample"),
        (dict(override_generation_config={"top_p": 2}), "top_p must be above 0 and at most 1"),
        (dict(override_generation_config={"top_k": "x"}), "top_k must be a positive whole"),
        (dict(override_generation_config={"max_new_tokens": 0}), "max_new_tokens must be"),
        (dict(generation_config="/no/where"), "cannot read /no/where/generation_config.json"),
        (dict(default_chat_template_kwargs={"messages": []}), "cannot set messages"),
        (dict(reasoning_parser="kimi_k3"), "does not fit this model"),
        (dict(tokenizer="/no/where"), "/no/where not found"),
        (dict(tokenizer=str(Path(__file__).parent)), "has no tokenizer.json"),
    ],
)
def test_a_bad_setting_is_named_at_start_up(served, settings, message):
    with pytest.raises(DisaggError, match=message):
        served(**settings)


def test_overrides_reach_the_language_model_of_a_multimodal_config():
    document = {"tied": False, "text_config": {"layers": 9, "rope": {"kind": "a", "base": 1}}}
    overrides = {"tied": True, "rope": {"kind": "b"}, "new": 1, "text_config": {"layers": 2}}
    assert with_overrides(document, overrides) == {
        "tied": True,
        "text_config": {"layers": 2, "rope": {"kind": "b"}, "new": 1},
    }
