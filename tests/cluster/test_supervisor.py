"""The supervisor's calls to an actor, with no Ray cluster."""

import subprocess
import sys

# In a process of its own, since Ray reads its switches as it is imported.
SWALLOWED = """
import asyncio
from types import SimpleNamespace
from disagg.cluster.ray import supervisor

supervisor.RECONNECT_SECONDS, supervisor.restarts_of = 0.05, lambda actor: 0
answers = iter([asyncio.Event().wait(), asyncio.sleep(0, 0.5)])
actor = SimpleNamespace(progress=SimpleNamespace(remote=answers.__next__))
print(asyncio.run(asyncio.wait_for(supervisor._progress_of(actor, "decode-0"), 30)))
"""


def test_a_loading_worker_is_asked_again_if_a_partition_swallowed_its_answer():
    assert subprocess.check_output([sys.executable, "-c", SWALLOWED], text=True) == "0.5\n"
