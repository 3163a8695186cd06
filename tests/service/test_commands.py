import json
import os
import socket
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

from disagg.models.toy import write_toy_model
from disagg.verify.compare import against_transformers, largest_gap
from disagg.verify.runs import Run
from tests.oracle import tiny_models
from tests.support.service import disagg, serving, wait_for
from tests.support.tokenizer import with_tokenizer

PLANTED_FAULT = """
import sys
if any("default_worker" in argument for argument in sys.orig_argv):
    from disagg_kernels.kda import reference
    right = reference._activate
    reference._activate = lambda q, k, v, gate, *rest: right(q, k, v, gate + 1, *rest)
"""


def test_generate_and_status(checkpoint, tmp_path):
    folder = with_tokenizer(checkpoint("llama"), tmp_path / "model")
    (tmp_path / "serve.yaml").write_text("served_model_name: little\ndecode: 2\n")
    overrides = "--hf-overrides.max_position_embeddings", 99, "--max_num_seqs=3"
    with serving(folder, "--config", tmp_path / "serve.yaml", *overrides) as service:
        assert service.client.model_info().max_model_len == 99
        expected = service.client.generate("<user>hi<bot>", temperature=0, max_tokens=5)
        flags = "--address", service.grpc_address, "--temperature", 0, "--max-tokens", 5
        chat = disagg("generate", "hi", *flags)
        assert chat.stdout.splitlines() == (expected.text + "\n").splitlines()
        assert "13 tokens in (13 transferred), 5 out; tokenize" in chat.stderr
        flags = "--address", service.http_address, *flags[2:]
        ids = disagg("generate", "--tokens", ",".join(map(str, b"<user>hi<bot>")), *flags)
        assert list(map(int, ids.stdout.split())) == expected.token_ids
        refused = disagg("generate", "--tokens", "999", *flags)
        assert refused.returncode == 1 and "token 999" in refused.stderr

        table = disagg("status", "--address", service.http_address).stdout
        assert table.startswith("little") and table.count("ready") == 3
        document = json.loads(disagg("status", "--address", service.http_address, "--json").stdout)
        assert [w["role"] for w in document["workers"]] == ["prefill", "decode", "decode"]
        for worker in ("decode-0", "decode-1"):
            assert f'phase="decode",role="decode",worker="{worker}"' in service.get("metrics")[1]


@pytest.mark.parametrize(
    "command", [["status"], ["generate", "hi"], ["scale", "--decode", 2], ["restart"]]
)
def test_no_service_is_one_line(command):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        result = disagg(*command, "--address", address)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and address in line


def test_scale_finds_the_secret_of_a_service_on_a_socket(checkpoint, tmp_path):
    flags = "--prefill", 0, "--http-socket", "http"
    with serving(checkpoint("llama"), *flags, ready=False, cwd=tmp_path) as service:
        wait_for(lambda: "ready: " in service.output())
        result = disagg("scale", "--decode", 1, "--address", f"unix:{tmp_path}/http")
        assert "0 prefill and 1 decode workers are ready" in result.stdout, result


@pytest.mark.slow
def test_a_demo_of_a_model_that_cannot_chat_ends_in_one_line(checkpoint):
    result = disagg("demo", "--model", checkpoint("llama"))
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: ")


def test_the_version():
    assert disagg("--version").stdout == f"disagg {metadata.version('disagg')}\n"


def test_the_gateway_imports_neither_torch_nor_ray():
    check = "import sys, disagg.gateway.server; assert not {'torch', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.slow
def test_verify_passes_and_then_catches_a_real_difference(tmp_path):
    write_toy_model(tmp_path)
    result = disagg("verify", tmp_path, "--device", "cpu")
    assert result.returncode == 0 and result.stdout.count("\nok ") == 4, result
    assert "prompts of 199, 67, 35, 1 tokens" in result.stdout

    # A state that forgets too quickly, planted in the workers.
    (tmp_path / "sitecustomize.py").write_text(PLANTED_FAULT)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = disagg("verify", tmp_path, "--device", "cpu", PYTHONPATH=path)
    assert result.returncode == 1 and "MISMATCH against transformers" in result.stdout, result


def test_runs_are_compared_up_to_where_they_part():
    def run(tokens, *rows):
        ids, logprobs = (
            np.array([list(row) for row in rows]),
            np.array([[*r.values()] for r in rows]),
        )
        return [Run([1], tokens, ids, logprobs, 1)]

    ours = run([4, 5], {4: -1.0, 6: -1.0}, {5: -0.1, 7: -3.0})
    assert largest_gap(ours, run([6, 9], {6: -1.0, 4: -1.0}, {9: -0.5, 1: -1.0})) == 0
    assert largest_gap(ours, run([4, 5], {4: -1.0, 6: -1.0}, {5: -0.1, 7: -2.5})) == 0.5
    assert largest_gap(ours, run([8, 5], {8: -1.0, 9: -2.0}, {5: -0.1, 7: -3.0})) == 1


def test_in_bf16_the_bar_is_transformers_own_error(checkpoint):
    folder, prompt, tokens = checkpoint("llama"), tiny_models.prompt(9), [3, 4, 5]
    top = tiny_models.logprobs(tiny_models.load(folder), prompt, tokens).topk(8)
    runs = [
        [Run(prompt, tokens, top.indices.numpy(), top.values.numpy() + e, 9)] for e in (2e-3, 1)
    ]
    assert [c.passed for c in against_transformers(folder, runs, "cpu", "bfloat16")] == [
        True,
        False,
    ]
    assert [c.passed for c in against_transformers(folder, runs, "cpu", "float32")] == [
        False,
        False,
    ]
