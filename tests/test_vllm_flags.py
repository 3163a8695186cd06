"""`vllm serve` command lines, with one word changed."""

import json
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
from typer.testing import CliRunner

from disagg.cli.main import app
from disagg.common.errors import ConfigError
from disagg.common.metrics import GatewayMetrics, WorkerMetrics
from disagg.common.settings import ServeConfig
from disagg.common.spellings import Takes, accepted_names, parse_usage
from disagg.common.vllm_flags import IGNORED, REFUSED, RENAMED, SHORT

# Each line, the settings that it changes, and the start of each of its notes.
LINES = [
    (
        "m --tensor-parallel-size 2 --gpu-memory-utilization 0.85 --trust-remote-code "
        "--disable-log-requests --block-size 32 --max-model-len 16384 --dtype half "
        "--quantization fp8 --no-enable-prefix-caching --max-num-batched-tokens=4096",
        dict(tensor_parallel=2, gpu_memory_utilization=0.85, no_request_log=True,
             page_size=32, max_model_len=16384, dtype="float16", quantization="fp8",
             no_prefix_cache=True, chunk_size=4096, trust_remote_code=True),
        [],
    ),
    (
        "--model m -tp 4 --prefill 2 --no-enable-chunked-prefill --trust-remote-code "
        "--block-size 1 --max_seq_len_to_capture 8192 --trust-remote-code --swap-space 4 "
        "--distributed-executor-backend ray",
        dict(tensor_parallel=4, prefill=2, page_size=16, trust_remote_code=True),
        ["--no-enable-chunked-prefill has", "--block-size 1 is taken as 16", "--max-seq-len-to",
         "--swap-space has", "--distributed-executor-backend has"],
    ),
    (
        "--enable-auto-tool-choice m --speculative-config.method mtp --tool-call-parser glm47 "
        "--speculative-config.num_speculative_tokens 2 --reasoning-parser glm45 "
        "--chat-template-content-format=string --served-model-name a b --max-num-seqs 8 "
        "--kv-cache-dtype fp8_e4m3 --moe-backend triton --linear-backend auto --max_model_len 128k",
        dict(speculative_tokens=2, tool_call_parser="glm47", reasoning_parser="glm45", max_seqs=8,
             served_model_name=("a", "b"), kv_cache_dtype="fp8", max_model_len=128_000),
        ["--enable-auto-tool-choice", "--chat-template-content-format", "--moe-backend",
         "--linear-backend"],
    ),
    (
        """m --tokenizer-mode auto --port 9001 --enforce-eager --max-model-len auto -O3
        --kv-transfer-config '{"kv_role": "kv_consumer"}' --no-disable-hybrid-kv-cache-manager
        -sc '{"method": "deepseek_mtp", "num_speculative_tokens": 4, "enforce_eager": true}'
        -cc.cudagraph_mode=FULL --kernel-config.enable_flashinfer_autotune=False""",
        dict(http_port=9001, enforce_eager=True, speculative_tokens=4),
        ["--tokenizer-mode", "--optimization-level", "--kv-transfer-config", "--no-disable-hybrid",
         "--speculative-config: enforce_eager", "--compilation-config", "--kernel-config"],
    ),
    (
        "m -tp=2 -pp 2 --data-parallel-size 2 --enable-expert-parallel -dcp 2 --nnodes 1 "
        "--max-model-len 1M --mm-encoder-tp-mode weights --cudagraph-capture-sizes 1 2 4",
        dict(tensor_parallel=2, pipeline_parallel=2, data_parallel=2, expert_parallel=True,
             max_model_len=1 << 20),
        ["--decode-context-parallel-size", "--nnodes has", "--mm-encoder-tp-mode",
         "--cudagraph-capture-sizes"],
    ),
    (
        """m --hf-overrides '{"a": 1}' --hf-overrides.rope.factor 4.0 --hf_overrides.rope.my_kind x
        --default-chat-template-kwargs.thinking=False --seed 0 --generation-config vllm -tp 1
        --api-key one two --api-key=three --uds s --ssl-certfile c --ssl-keyfile k
        --allowed-origins '["https://a.example", "*"]'""",
        dict(hf_overrides={"a": 1, "rope": {"factor": 4.0, "my_kind": "x"}}, seed=0,
             default_chat_template_kwargs={"thinking": False}, generation_config="vllm",
             api_key=("one", "two", "three"), http_socket="s", tls_cert="c", tls_key="k",
             allowed_origins=("https://a.example", "*")),
        [],
    ),
    (
        "--no-enable-prefix-caching --enable-prefix-caching --enforce-eager --no-enforce-eager "
        "--port 1 --port 2 --tensor-parallel 2 --served-model-name a m",
        dict(http_port=2, tensor_parallel=2, served_model_name=("a",)),
        [],
    ),
]  # fmt: skip


@pytest.fixture
def serve(monkeypatch):
    """Runs `disagg serve` up to the start of the service. Returns its settings and its notes."""
    seen = []
    monkeypatch.delenv("DISAGG_API_KEY", raising=False)
    monkeypatch.setattr(
        "disagg.launcher.service.serve_until_signalled", lambda config, *_: seen.append(config)
    )

    def run(line):
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        if result.exit_code:
            raise ConfigError(" ".join(result.output.replace("│", " ").split()))
        return seen.pop(), [line.removeprefix("note: ") for line in result.stderr.splitlines()]

    return run


@pytest.mark.parametrize(("line", "changed", "notes"), LINES)
def test_each_flag_has_its_effect_or_its_line(serve, line, changed, notes):
    config, printed = serve(line)
    assert config == ServeConfig("m", **changed)
    assert len(printed) == len(notes) and all(map(str.startswith, printed, notes)), printed


def respelt(line, form):
    """The line with each flag, and the words up to the next, in another form."""
    groups = [[]]
    for word in shlex.split(line):
        if word.startswith("-"):
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    flags = (word for group in groups[1:] for word in form(*group))
    return shlex.join([*groups[0], *flags])


def with_equals(flag, *values):
    joins = len(values) == 1 and values != ("m",)
    return [f"{flag}={values[0]}"] if joins else [flag, *values]


def with_spaces(flag, *values):
    return [flag, *values]


def with_underscores(flag, *values):
    return [re.sub(r"(?<=\w)-", "_", flag), *values]


def with_keys(flag, *values):
    if not "".join(values).startswith("{"):
        return [flag, *values]
    items = json.loads(values[0]).items()
    return [word for key, x in items for word in (f"{flag}.{key}", json.dumps(x).strip('"'))]


@pytest.mark.parametrize("form", [with_equals, with_spaces, with_underscores, with_keys])
def test_every_form_means_the_same(serve, form):
    for line, *_ in LINES:
        assert serve(respelt(line, form)) == serve(line), line


def test_every_switch_can_be_negated(serve):
    names = accepted_names(ServeConfig.__dataclass_fields__)
    switches = [name for name in names if f"no_{name}" in names]
    assert {"enforce_eager", "enable_prefix_caching", "trust_remote_code"} <= set(switches)
    for name in switches:
        assert serve(f"m --{name} --no-{name}")[0] == serve(f"m --{name}=false")[0], name


def test_the_page_names_only_flags_and_metrics_that_exist():
    page = (Path(__file__).parents[1] / "docs/vllm.md").read_text()
    same = page[page.index("### The same name") : page.index("### Another name")]
    flags = {name.replace("-", "_") for name in re.findall(r"`--([\w-]+)", same)}
    assert flags - set(ServeConfig.__dataclass_fields__) == {"config"}
    series = set(re.findall(r"`(disagg_\w+?)(?:_total|_sum|_count)?[`{]", page))
    registries = GatewayMetrics().registry, WorkerMetrics().registry
    assert series and series <= {family.name for each in registries for family in each.collect()}


def test_every_listed_flag_is_noted_or_refused(serve):
    def each(rules):
        for rule in rules:
            for name, takes in parse_usage(rule.flags).items():
                yield name.replace("_", "-"), "" if takes is Takes.NOTHING else "7", rule.text

    line = " ".join(f"--{name} {value}" for name, value, _ in each(IGNORED))
    notes = [f"--{name} has no effect: {text}" for name, _, text in each(IGNORED)]
    assert serve(f"m {line}") == (ServeConfig("m"), notes)
    for name, value, text in each(REFUSED):
        with pytest.raises(ConfigError) as refusal:
            ServeConfig.load(None, {"model": "m", name.replace("-", "_"): value or True})
        assert str(refusal.value) == f"--{name} is not supported: {text}"


def test_no_name_has_two_meanings():
    rows = [*RENAMED, *(rule.flags for rule in IGNORED + REFUSED)]
    names = [name for row in rows for name in parse_usage(row)]
    settings = [field.name for field in fields(ServeConfig)]
    assert len({*names, *settings}) == len(names) + len(settings)
    assert set(RENAMED.values()) <= set(settings)
    assert set(parse_usage(" ".join(SHORT.values()))) <= {*names, *settings}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --max-num-seqs 0", "^--max-num-seqs must be at least 1"),
        ("m --max-model-len 12x", "--max-model-len must be a whole number, not '12x'"),
        ("m --max-model-len 0.1K", "--max-model-len must be a whole number"),
        ("m --gpu-memory-utilization 90", "must be above 0 and at most 1"),
        ("m --gpu-memory-utilization nan", "must be above 0 and at most 1"),
        ("m --block-size 0", "--block-size must be one of 16"),
        ("m --port 1 --http-port 2", "--port and --http-port disagree"),
        ("m --port", "--port needs a value"),
        ("m --port --enforce-eager", "--port needs a value"),
        ("m --port.a 1", "--port must be a whole number"),
        ("m --enforce-eager=maybe", "--enforce-eager must be true or false"),
        ("--api-key one hush", "^(?!.*hush).*after --api-key may be MODEL or a value"),
        ("m --model n", "give the model once"),
        ("m --hf-overrides {a:1}", "--hf-overrides must be valid JSON"),
        ("m --hf-overrides [1]", "--hf-overrides must be a JSON object"),
        ("m --hf-overrides.a 1 --hf-overrides.a.b 2", "is not a key of a JSON object"),
        ("m -sc.method eagle3", "method eagle3 is not supported; .* give mtp"),
        ("m -sc.model org/draft", "method draft_model is not supported"),
        ("m -sc.num_speculative_tokens 9", "--speculative-config must be at most 8"),
        ("m --tool-call-parser mistral", "must be one of auto, deepseek_v3"),
        ("m --load-format dummy", "--load-format is not supported: .*--dry-run"),
        ("m --hf-token=hush", "^(?!.*hush).*set HF_TOKEN"),
        ("m --max-num-seq 4", r"Did you mean --max-num-seqs\?"),
        ("m --enable-teleport=hush", "^(?!.*hush).*no such flag: --enable-teleport. See --help"),
    ],
)
def test_mistakes_are_named(serve, line, message):
    with pytest.raises(ConfigError, match=message):
        serve(line)


def test_a_config_file_of_vllm(serve, tmp_path):
    (file := tmp_path / "vllm.yaml").write_text("""
        model: m
        port: 9001
        max-model-len: 8K
        enforce-eager: true
        no-enable-prefix-caching: true
        trust-remote-code: true
        served-model-name: [a, 1.10]
        speculative-config: {method: mtp, num_speculative_tokens: 3}
        hf-overrides: {eps: 1e-06, name: "7", tied: False, rope: {factors: [1, 2.5]}}
        override-generation-config: '{"top_k": 5}'
    """)
    config, notes = serve(f"--config {file} --http-port 1 --no-enforce-eager")
    overrides = dict(eps=1e-6, name="7", tied=False, rope=dict(factors=[1, 2.5]))
    assert not notes and config == ServeConfig(
        "m", max_model_len=8192, no_prefix_cache=True, speculative_tokens=3, hf_overrides=overrides,
        http_port=1, served_model_name=("a", "1.10"), override_generation_config=dict(top_k=5),
        trust_remote_code=True,
    )  # fmt: skip
    assert serve(f"--config={file} --max-model-len -1")[0].max_model_len is None


def test_verify_and_the_sidecar_take_the_spellings_of_their_own_settings(monkeypatch):
    seen = []
    monkeypatch.setattr("disagg.launcher.sidecar.run_sidecar", lambda c, _: seen.append(c))
    monkeypatch.setattr("disagg.verify.compare.run_verification", lambda c: not seen.append(c))
    for line, code in [
        ("gateway --controller h:1 --port 9001", 0),
        ("verify m -tp 2 --block_size 32", 0),
        ("gateway --controller h:1 -tp 2", 2),
        ("verify m --port 9001", 2),
    ]:
        assert CliRunner().invoke(app, line.split()).exit_code == code, line
    sidecar, verified = seen
    assert sidecar.http_port == 9001
    assert (verified.tensor_parallel, verified.page_size) == (2, 32)
