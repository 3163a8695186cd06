"""What a worker rank makes of its driver's messages."""

import multiprocessing
from types import SimpleNamespace

import pytest

from disagg.common.layout import Layout
from disagg.engine.plan import NO_PADDING
from disagg.engine.runner.driver import PlanEncoder, run_worker_rank


@pytest.mark.parametrize("layout", [Layout(2), Layout(pipeline=2)], ids=str)
def test_a_rank_ends_without_an_error_when_its_driver_is_killed(layout):
    (driver, link), launched = multiprocessing.Pipe(), []
    driver.send_bytes(PlanEncoder().encode([], NO_PADDING))
    driver.close()
    runner = SimpleNamespace(launch=lambda *step: launched.append(step))
    run_worker_rank(runner, SimpleNamespace(links=[link], layout=layout))
    assert launched == [([], NO_PADDING)]
