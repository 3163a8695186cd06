"""Codex CLI completes a tool loop, with the command in the docs.

    npm install -g @openai/codex
    tests/deploy/isolated .venv/bin/pytest tests/gateway/test_codex.py

A network namespace keeps port 8000 free, and Codex from calling its makers.
"""

import asyncio
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.agents import agent_model, call, scripted_model
from tests.support.fleet import on_a_loop

CONTEXT = 32768  # its prompt has over 20,000 bytes, and a byte is a token here
IS_ISOLATED = [name for _, name in socket.if_nameindex()] == ["lo"]


def reader(prompt):
    if "</tool_call><tool>" not in prompt:
        return call("exec_command", cmd="cat note.txt")
    return "It says " + prompt.removesuffix("<assistant>").split()[-1]


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("codex") and IS_ISOLATED), reason="needs Codex CLI and tests/deploy/isolated"
)
@on_a_loop
async def test_codex_runs_a_command_and_answers_from_it(checkpoint, tmp_path, monkeypatch):
    folder = agent_model(checkpoint, tmp_path / "model", max_position_embeddings=CONTEXT)
    subprocess.run(["git", "init", "-q", project := tmp_path / "project"], check=True)
    (project / "note.txt").write_text("umbrella\n")
    page = (Path(__file__).parents[2] / "docs/coding-agents.md").read_text()
    settings = dict(cache_tokens=CONTEXT, http_port=8000, served_model_name="coder")
    async with scripted_model(folder, monkeypatch, **settings) as model:
        model.reply = reader
        codex = await asyncio.create_subprocess_shell(
            re.search(r"```sh\n(codex .*?)```", page, re.S)[1],
            cwd=project,
            env=dict(PATH=os.environ["PATH"], HOME=str(tmp_path)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        answer, _ = await codex.communicate()
    assert (codex.returncode, answer.decode().strip()) == (0, "It says umbrella")
    assert len(model.prompts) == 2
