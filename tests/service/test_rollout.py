"""`disagg restart --model` under load, on a fleet that has no GPU to spare."""

import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby

import httpx
import pytest

from disagg.cluster.rollout import HOLD_SECONDS
from tests.deploy.test_sidecar import PORTS, sidecar
from tests.oracle import tiny_models
from tests.support.faults import rigged
from tests.support.service import wait_for
from tests.support.tokenizer import with_tokenizer
from tests.support.traffic import traffic

pytestmark = pytest.mark.faults

CHAT = [{"role": "user", "content": "hi"}]
# Ray is told of one GPU, which the workers then do not find.
ONE_GPU = dict(RAY_OVERRIDE_RESOURCES='{"GPU": 1}', CUDA_VISIBLE_DEVICES="99")


def test_a_change_of_model_under_load_fails_no_request(checkpoint, tmp_path):
    old = with_tokenizer(checkpoint("llama"), tmp_path / "old")
    new = with_tokenizer(checkpoint("kimi_linear"), tmp_path / "new")
    (new / "tokenizer_config.json").write_text(json.dumps({"chat_template": "new"}))
    broken = shutil.copytree(new, tmp_path / "broken")
    shutil.copy(old / "model.safetensors", broken)

    def chat(gateway, send=bytes):
        body = json.dumps(dict(model=str(old), messages=CHAT, temperature=0, max_tokens=8))
        url = f"http://{gateway.http_address}/v1/chat/completions"
        answer = http.post(url, content=send(body.encode()))
        reply = answer.raise_for_status().json()
        return reply["model"], reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]

    def tokens(gateway):
        return gateway.client.generate([1, 2], temperature=0, max_tokens=8).token_ids

    def slowly(body):
        """Only the gateway knows of this request, until no worker of its model has another."""
        yield body[:9]
        wait_for(lambda: responses[-1].HasField("finish"))
        time.sleep(HOLD_SECONDS + 1)
        yield body[9:]

    def is_greedy(model, output):
        logprobs = tiny_models.logprobs(tiny_models.load(model), [1, 2], output)
        return all(
            row[token] > row.max() - 1e-4 for row, token in zip(logprobs, output, strict=True)
        )

    http = httpx.Client(timeout=200, trust_env=False, headers={"Connection": "close"})
    with http, rigged(old, tmp_path, "--drain-seconds", 1, **ONE_GPU) as rig:
        service = rig.service
        with sidecar(tmp_path, service.status()["controller"]["address"], *PORTS) as other:
            other.wait_until_ready()
            requests = [partial(ask, each) for ask in (chat, tokens) for each in (service, other)]
            before = [request() for request in requests]
            with traffic(requests) as replies, ThreadPoolExecutor() as pool:
                result = rig.command("restart", "--model", tmp_path / "nowhere")
                assert result.returncode == 1 and "no such folder" in result.stderr
                result = rig.command("restart", "--model", broken)
                assert result.returncode == 1 and "old model is still served" in result.stderr
                assert f"change to {broken}: failed" in rig.command("status").stdout

                # This stream outlasts the drain's time, and the controller.
                (tmp_path / "slow").touch()
                stream = other.client.stream([1, 2], temperature=0, max_tokens=1000)
                responses = [next(stream)]
                late = pool.submit(chat, service, slowly)
                assert rig.command("restart", "--model", new, "--no-wait").returncode == 0
                wait_for(lambda: service.status()["rollout"]["state"] == "finishing")
                os.kill(service.status()["controller"]["pid"], signal.SIGKILL)
                wait_for(lambda: service.status()["controller"]["restarts"])
                wait_for(lambda: replies[3][-1] != before[3])
                assert service.workers()["decode-0"]["requests_open"]
                (tmp_path / "slow").unlink()
                responses += stream
                assert late.result() == before[0]
                service.wait_until_idle()
            after = [request() for request in requests]

        assert after[0][:2] == (str(new), len("new"))
        long = [token for response in responses for token in response.token_ids]
        assert len(long) == 1000 and is_greedy(old, long) and is_greedy(new, after[2])
        for own, *expected in zip(replies, before, after, strict=True):
            assert [reply for reply, _ in groupby(own)] == expected
        workers = service.workers().values()
        assert sorted((w["role"], w["generation"]) for w in workers) == [
            ("decode", 2),
            ("prefill", 2),
        ]
        print(f"{sum(map(len, replies))} requests, none failed")
