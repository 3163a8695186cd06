"""Loaded into a service's workers through PYTHONPATH. Files in a folder steer their faults.

A worker that comes to the stage `prefill`, `transfer`, `decode` or `load` waits while a file of
that name exists, and leaves `reached` beside it; `worker_rank` holds the ranks that do not sample.
While a file `slow` exists, each step pauses. Two prompts of one token are special.
"""

import asyncio
import ctypes
import importlib
import os
import time
from pathlib import Path

FOLDER = Path(os.environ["PLANTED_FAULTS"])
DEADLY, HOLDS_THE_GIL = [254], [255]
GIL_SECONDS = 17  # longer than a freeze may go unnoticed


def held_at(stage):
    if held := (FOLDER / stage).exists():
        (FOLDER / "reached").touch()
    return held


def plant():
    from disagg.engine.runner.model_runner import ModelRunner
    from disagg.kv_transfer.receiver import Receiver

    forward, settled = ModelRunner.forward, Receiver.settled

    def faulty_forward(self, plan, *rest, **options):
        if (FOLDER / "slow").exists():
            time.sleep(0.1)
        while not self.model.ranks.is_driver and held_at("worker_rank"):
            time.sleep(0.02)
        for work in plan:
            whole_prompt = list(work.tokens) if work.draw and not work.cached else None
            if whole_prompt == DEADLY:
                raise RuntimeError("a planted fault")
            if whole_prompt == HOLDS_THE_GIL:
                ctypes.PyDLL(None).sleep(GIL_SECONDS)
            midway = work.draw.number > 3 if work.decoding else work.cached
            while midway and held_at("decode" if work.decoding else "prefill"):
                time.sleep(0.02)
        return forward(self, plan, *rest, **options)

    async def faulty_settled(self, seconds):
        while held_at("transfer"):
            await asyncio.sleep(0.02)
        return await settled(self, seconds)

    ModelRunner.forward, Receiver.settled = faulty_forward, faulty_settled


def import_module(name, package=None, real=importlib.import_module):
    """Only a worker imports its server, so no other process pays for torch."""
    if name == "disagg.worker.server":
        while held_at("load"):
            time.sleep(0.02)
        plant()
    return real(name, package)


importlib.import_module = import_module
