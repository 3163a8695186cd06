from dataclasses import replace

import pytest
import torch

from disagg.distributed.process_group import ProcessGroup, Rendezvous


@pytest.mark.gpu
def test_nccl_runs_the_collectives_inside_a_graph():
    """One GPU holds a group of one. It is called as a larger one would be."""
    group = ProcessGroup(Rendezvous.first(1, "127.0.0.1"), torch.device("cuda"))
    ranks, x = replace(group.ranks, size=2), torch.arange(4.0, device="cuda")
    gathered, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()

    def step():
        torch.distributed.all_gather([gathered], ranks.broadcast(ranks.sum(x * 2), 0), ranks.group)

    step()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    x += 1
    graph.replay()
    assert group.capturable and gathered.tolist() == [2, 4, 6, 8]
