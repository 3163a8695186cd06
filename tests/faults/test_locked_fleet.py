"""API keys, TLS and mutual TLS together, on a real fleet that then loses a worker."""

import json
import os
import signal

import pytest

from disagg.client import Client, RequestError
from disagg.launcher.local_secret import own_secret
from tests.support.certificates import issue
from tests.support.service import alive, disagg, serving
from tests.support.tokenizer import with_tokenizer

pytestmark = pytest.mark.faults

KEY, SECRET, PROMPT = "the-api-key", "the-secret-of-the-cluster", "a private matter"


def test_a_locked_fleet_serves_fails_over_and_tells_nothing(checkpoint, tmp_path):
    folder = with_tokenizer(checkpoint("llama"), tmp_path / "model")
    (cert, key, ca), inner = issue(tmp_path, "public", "IP:127.0.0.1"), issue(tmp_path, "inner")
    (tmp_path / "secret").write_text(SECRET + "\n")
    flags = [
        *("--tls-cert", cert, "--tls-key", key, "--cluster-secret-file", tmp_path / "secret"),
        *("--cluster-tls-cert", inner[0], "--cluster-tls-key", inner[1]),
        *("--cluster-tls-ca", inner[2]),
    ]
    with (
        serving(folder, *flags, DISAGG_API_KEY=KEY) as service,
        Client(service.grpc_address, api_key=KEY, tls=ca) as client,
    ):
        http = "--address", service.http_address, "--tls-ca", ca
        assert "API key is missing" in disagg("status", *http).stderr
        status = json.loads(disagg("status", *http, "--json", DISAGG_API_KEY=KEY).stdout)
        said = disagg(
            "generate",
            PROMPT,
            "--max-tokens",
            2,
            "--address",
            service.grpc_address,
            "--tls-ca",
            ca,
            "--api-key",
            KEY,
        )
        assert said.returncode == 0 and "(27 transferred)" in said.stderr

        stream = client.stream(PROMPT, max_tokens=900, seed=1)
        next(stream)
        os.kill(status["workers"][1]["pid"], signal.SIGKILL)
        assert list(stream)[-1].finish.usage.migrations == 1
        with pytest.raises(RequestError, match="top_p"):
            client.generate(PROMPT, top_p=2)
        scaled = disagg(
            "scale", "--prefill", 0, *http, "--cluster-secret-file", tmp_path / "secret"
        )
        assert scaled.returncode == 0, scaled

        assert not own_secret(service.http_address)
        processes = alive(service.descendants())
        commands = " ".join(word for process in processes for word in process.cmdline())
        told = service.output() + commands + service.get("metrics", ca)[1] + json.dumps(status)
        assert "moving it" in told and "disagg_migrations_total 1.0" in told
        assert not any(private in told for private in (KEY, SECRET, PROMPT))
        assert not any(KEY in process.environ().values() for process in processes)
