"""The supervisor's calls to an actor, with no Ray cluster."""

import subprocess
import sys

import pytest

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

# After a partition has healed, the old process answers twice before its kill lands.
LATE_KILL = """
import asyncio, sys
from unittest import mock
from disagg.cluster.ray import supervisor
from disagg.v1 import controller_pb2 as pb

first = pb.WorkerState.Value(f"WORKER_STATE_{sys.argv[1]}")
answers = ["the old process", "the old process", "the next process"]
cut_off = [supervisor._CannotServe("no answer")] * (first == pb.WORKER_STATE_STARTING)
actor, ray_sees = mock.Mock(), mock.Mock(restarts=0)

async def start(_):
    if cut_off:
        raise cut_off.pop()
    ray_sees.restarts = len(answers) == 1
    return pb.Endpoint(address=answers.pop(0))

def set_state(member, state, error=""):
    member.state = state
    if state == pb.WORKER_STATE_READY:
        sys.exit(print(member.endpoint.address))

mock.patch.multiple(
    supervisor, FIRST_DELAY_SECONDS=0, KILL_SECONDS=0, worker_actor=lambda _: actor,
    admit_worker=lambda *_: "", full_folder=str, restarts_of=lambda _: ray_sees.restarts,
    _death_of=lambda *_: asyncio.Event().wait(),
).start()
supervisor.ray.kill = mock.Mock()
state = mock.MagicMock(set_state=set_state)
one = supervisor.WorkerSupervisor(mock.Mock(), pb.Member(state=first), state, None)
one._start, one._name_heirs = start, mock.AsyncMock()
one._watch_heartbeat = mock.AsyncMock(return_value="is cut off")
asyncio.run(one._keep_alive())
"""


def test_a_loading_worker_is_asked_again_if_a_partition_swallowed_its_answer():
    assert subprocess.check_output([sys.executable, "-c", SWALLOWED], text=True) == "0.5\n"


@pytest.mark.parametrize("first", ["READY", "STARTING"], ids=["while serving", "while loading"])
def test_a_process_that_outlives_its_kill_never_serves_again(first):
    output = subprocess.check_output([sys.executable, "-c", LATE_KILL, first], text=True)
    assert output == "the next process\n"
