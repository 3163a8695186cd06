"""A real fleet with a pipeline for prefill, and data-parallel groups for decode."""

import signal

import pytest

from tests.support.faults import CASES, rigged
from tests.support.service import alive, wait_for

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def rig(checkpoint, tmp_path_factory):
    flags = "--prefill-pipeline-parallel", 2, "--decode-data-parallel", 2, "--expert-parallel"
    # On a loaded machine, ranks that wait for each other have taken a second a step.
    flags += "--step-timeout-seconds", 20, "--drain-seconds", 200
    with rigged(checkpoint("glm5_next"), tmp_path_factory.mktemp("faults"), *flags) as rig:
        yield rig


def assert_replaced(rig, group):
    wait_for(lambda: not alive(group))
    rig.service.wait_until_idle()
    assert rig.check().transferred_tokens


@pytest.mark.parametrize(("role", "rank"), [("decode", 0), ("decode", 1), ("prefill", 1)])
def test_streams_outlive_a_rank(rig, role, rank):
    group = rig.ranks(f"{role}-0")
    with rig.holding(role) as reached:
        finish = rig.start_cases()
        reached()
        rig.wait_until_open("decode")
        group[rank].kill()
        wait_for(lambda: not alive(group))
    assert [usage.migrations for usage in finish()] == [role == "decode"] * len(CASES)
    assert_replaced(rig, group)


def test_a_rank_that_hangs_is_noticed_by_those_that_wait_for_it(rig):
    """First in a step, where it still answers gRPC's pings; then as the worker starts again."""
    group, known = rig.ranks("prefill-0"), rig.service.descendants()

    def starting():
        new = (process for process in alive(rig.service.descendants()) if process not in known)
        return [process for process in new if process.name().startswith("ray::RankActor")]

    with rig.holding("load"):
        with rig.holding("worker_rank"):
            finish = rig.start_cases()
            wait_for(lambda: not alive(group))
        assert not any(usage.migrations for usage in finish())
        (frozen,) = wait_for(starting)
        frozen.suspend()
        wait_for(lambda: "prefill-0 has not answered for 20 s" in rig.service.output())
    assert_replaced(rig, [frozen])


def test_every_group_finishes_its_streams_when_the_worker_drains(rig):
    group = rig.ranks("decode-0")
    with rig.holding("decode") as reached:
        finish = rig.start_cases()
        reached()
        rig.wait_until_open("decode")
        group[0].send_signal(signal.SIGTERM)
        wait_for(lambda: rig.service.workers()["decode-0"]["state"] == "draining")
    assert not any(usage.migrations for usage in finish())
    assert_replaced(rig, group)
