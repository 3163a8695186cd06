"""A worker's ranks as they meet: what they check, and how long they wait for each other."""

import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from disagg.common.errors import DisaggError
from disagg.common.layout import Layout
from disagg.distributed.collectives import Axis
from disagg.distributed.process_group import ProcessGroup, Rendezvous

CPU = torch.device("cpu")


def form(layout, timeout=60):
    first = Rendezvous.first(layout, "127.0.0.1", timeout)
    places = [first._replace(rank=n) for n in range(layout.ranks)]
    with ThreadPoolExecutor(layout.ranks) as pool:
        return list(pool.map(ProcessGroup, places, [CPU] * layout.ranks))


def test_each_axis_logs_its_path_and_bandwidth(caplog):
    with caplog.at_level(logging.INFO):
        groups = form(Layout(2, 2, 2))
    pattern = r"(\w+)-parallel collectives of 2 ranks are right: gloo within a node, [\d.e-]+ GB/s"
    assert re.findall(pattern, caplog.text) == ["tensor", "data", "pipeline"]
    assert [group.rank for group in groups if group.ranks.is_driver] == [0, 4]


@pytest.mark.parametrize(
    ("method", "layout", "named"),
    [
        ("sum", Layout(2), "all-reduce between 2 tensor"),
        ("all_to_all", Layout(2), "all-to-all between 2 tensor"),
        ("reduce_scatter", Layout(data=2), "reduce-scatter between 2 data"),
        ("broadcast", Layout(pipeline=2), "broadcast between 2 pipeline"),
    ],
)
def test_a_wrong_collective_stops_the_start(monkeypatch, method, layout, named):
    right = getattr(Axis, method)
    monkeypatch.setattr(Axis, method, lambda *arguments: right(*arguments).roll(1, -1))
    with pytest.raises(DisaggError, match=f"the {named}-parallel ranks gave a wrong result"):
        form(layout)


def test_a_rank_that_never_arrives_is_named():
    with pytest.raises(DisaggError, match=r"rank 1 has made no progress for 0\.2 s"):
        ProcessGroup(Rendezvous.first(Layout(2), "127.0.0.1", timeout=0.2), CPU)


def test_a_rank_is_waited_for_as_long_as_it_loads():
    groups = form(Layout(2))
    for group in groups:
        group._rendezvous = group._rendezvous._replace(timeout=1.5)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(groups[0].minimum, [3])
        for _ in range(40):
            groups[1].report_progress()
            time.sleep(0.1)
        assert groups[1].minimum([2]) == waiting.result() == [2]
