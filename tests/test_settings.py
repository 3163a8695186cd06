import inspect
import pickle
import runpy
from dataclasses import FrozenInstanceError, fields, replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from disagg.cli.main import app
from disagg.cli.serve import gateway, serve
from disagg.common.credentials import read_keys
from disagg.common.errors import ConfigError
from disagg.common.settings import ServeConfig, SidecarConfig
from disagg.planner.options import PlanOptions


@pytest.fixture
def load(tmp_path):
    def from_text(text, **flags):
        (tmp_path / "serve.yaml").write_text(text)
        return ServeConfig.load(tmp_path / "serve.yaml", flags)

    return from_text


def test_every_flag_is_a_key():
    flags = set(inspect.signature(serve).parameters) - {"context", "config"}
    flags -= {"dry_run", *vars(PlanOptions())}  # these start nothing
    assert flags == {field.name for field in fields(ServeConfig)}


def test_the_docs_and_the_chart_are_current():
    script = runpy.run_path(str(Path(__file__).parents[1] / "scripts/generate_settings.py"))
    for file, content in script["generated"]().items():
        assert file.read_text() == content, f"{file.name} is out of date: run make settings"


def test_flags_reach_the_config_as_their_types(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "disagg.launcher.service.serve_until_signalled", lambda config, *_: seen.append(config)
    )
    line = "serve m --page-size 16 --prefill 0 --local-prefill-below 7 --no-prefix-cache"
    line += " --kernel rope=triton --kernel conv=reference"
    result = CliRunner().invoke(app, line.split(), env={"DISAGG_API_KEY": "one"})
    assert result.exit_code == 0, result.output
    (config,) = seen
    assert (config.page_size, config.prefill, config.local_prefill_below) == (16, 0, 7)
    assert config.kernel == dict(rope="triton", conv="reference") and config.api_key == ("one",)
    assert config.no_prefix_cache is True and config.no_request_log is False


def test_a_config_is_a_frozen_value():
    config = ServeConfig("m", decode=2)
    assert pickle.loads(pickle.dumps(config)) == config == replace(ServeConfig("m"), decode=2)
    with pytest.raises(FrozenInstanceError):
        config.decode = 3
    with pytest.raises(ValueError, match="decoed"):
        ServeConfig("m", decoed=2)
    with pytest.raises(ConfigError, match="--decode must be at least 1, not 0"):
        replace(config, decode=0)


def test_a_flag_overrides_the_file(load):
    text = "model: m\nprefill: 3\ndecode: 2\nkernel: {conv: triton, rope: triton}\n"
    config = load(text, prefill=0, decode=None, kernel=("rope=reference",))
    assert (config.model, config.prefill, config.decode) == ("m", 0, 2)
    assert config.kernel == {"conv": "triton", "rope": "reference"}


def test_a_file_as_an_editor_may_save_it(load):
    assert load('\ufeffmodel: m\r\nchunk-size: "12"\r\nmax_seqs:\r\n') == ServeConfig(
        "m", chunk_size=12
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_values_are_read_as_their_keys_declare(tmp_path, encoding):
    text = """
        --Max-Seqs: 0100
        max_queue: ' 1_000 '
        served_model_name: 1.10
        model: no
        api_key: 12345
        allow-unauthenticated: "True"
        ray_address: ~
    """
    (tmp_path / "serve.yaml").write_text(text, encoding)
    assert ServeConfig.load(tmp_path / "serve.yaml", {"api_key": ()}) == ServeConfig(
        "no",
        max_seqs=100,
        max_queue=1000,
        served_model_name=("1.10",),
        api_key=("12345",),
        allow_unauthenticated=True,
    )


def test_a_key_file_must_be_utf_8(tmp_path):
    (tmp_path / "keys").write_text("hush\r\n", "utf-8-sig")
    assert read_keys(tmp_path / "keys") == ["hush"]
    (tmp_path / "keys").write_text("hush\r\n", "utf-16")
    with pytest.raises(ConfigError, match="keys is not UTF-8 text: save it as UTF-8"):
        read_keys(tmp_path / "keys")


def test_a_file_in_a_legacy_encoding_is_named(tmp_path):
    (tmp_path / "serve.yaml").write_text("model: modèle", "cp1252")
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        ServeConfig.load(tmp_path / "serve.yaml", {})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("pools: true", "--pools needs --ray-address"),
        ("log_format: xml", "--log-format must be one of auto, text, json"),
        ("pagesize: 16", "unknown key 'pagesize'; did you mean 'page_size'"),
        ("page_size: 48", "--page-size must be one of 16, 32, 64, 128"),
        ("chunk_size: 0", "--chunk-size must be at least 1"),
        ("decode: 1.5", "--decode must be a whole number"),
        ("prefill: yes", "--prefill must be a whole number"),
        ("http_port: 70000", "--http-port must be at most 65535"),
        ("local_prefill_below: -1", "--local-prefill-below must be auto or a number of tokens"),
        ("kernel: [triton]", "OP=BACKEND"),
        ("- a list", "key: value"),
        ("a: [", "line 1 is not valid YAML"),
        ("decode: 2\n\tprefill: 1", r"line 2 is not valid YAML: .*\\t"),
        ("decode:\u00a02\nprefill: 1", "line 2 is not valid YAML"),
        ("max-seqs: 2\nmax_seqs: 3", "line 2: max_seqs is given twice"),
        ("cache_tokens: 8,192", "--cache-tokens must be a whole number, not '8,192'"),
        ("decode: -1", "--decode must be at least 1"),
        ("decode: 3\nmax_decode: 2", "--max-decode 2 is below --decode 3"),
        ("allow_unauthenticated: maybe", "must be true or false"),
        ("kernel: &a [*a]", "nested deeper"),
        ("api_key: {hush: 1}", "--api-key must be a key or a list of keys$"),
        ('api_key: "hush', "^(?!.*hush).* not valid YAML"),
    ],
)
def test_mistakes_are_named(load, text, named):
    with pytest.raises(ConfigError, match=named):
        load(text, model="m")


def test_every_flag_of_the_sidecar_is_a_key():
    flags = set(inspect.signature(gateway).parameters) - {"context", "config"}
    assert flags == {field.name for field in fields(SidecarConfig)}
