"""A real fleet whose workers have two ranks each. Losing either restarts the group."""

import signal

import pytest

from tests.support.faults import CASES, rigged
from tests.support.service import alive, wait_for

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def rig(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with rigged(checkpoint("glm5_next"), folder, "--tensor-parallel", 2) as rig:
        yield rig


@pytest.mark.parametrize(
    ("stage", "victim", "rank", "sent"),
    [
        ("decode", "decode-0", 1, "SIGKILL"),
        ("transfer", "decode-0", 1, "SIGSTOP"),
        ("decode", "decode-0", 0, "SIGKILL"),
        ("transfer", "prefill-0", 1, "SIGKILL"),
        ("prefill", "prefill-0", 0, "SIGSTOP"),
    ],
)
def test_streams_outlive_a_rank(rig, stage, victim, rank, sent):
    group = rig.ranks(victim)
    with rig.holding(stage) as reached:
        finish = rig.start_cases()
        reached()
        rig.wait_until_open("decode")
        group[rank].send_signal(getattr(signal, sent))
        wait_for(lambda: not alive(group[:1]))
    assert [usage.migrations for usage in finish()] == [victim == "decode-0"] * len(CASES)
    rig.service.wait_until_idle()
    assert not alive(group) and len(rig.ranks(victim)) == 2
    assert rig.check().transferred_tokens


def test_scaling_down_removes_every_rank(rig):
    group = rig.ranks("prefill-0")
    assert rig.command("scale", "--prefill", 0).returncode == 0
    wait_for(lambda: not alive(group))
    assert not rig.check().transferred_tokens
