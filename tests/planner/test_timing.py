"""The planner's times: against an H100's, against what a rank really sends, and by hand."""

from collections import Counter
from dataclasses import dataclass, field, replace

import pytest
import torch

from disagg.common import hub
from disagg.common.layout import Layout
from disagg.distributed.collectives import Axis
from disagg.distributed.tensor_parallel import Ranks
from disagg.engine.plan import UNREAD, Padding, Work
from disagg.engine.runner.model_runner import ModelRunner
from disagg.kv_cache.pools import CachePools
from disagg.models.checkpoint import Checkpoint
from disagg.models.layers import token_split
from disagg.models.loader import build_model
from disagg.models.scope import Scope
from disagg.planner.hardware import GPUS, H100, Cluster, Collective
from disagg.planner.kernels import PROMPT_SECONDS
from disagg_kernels.backends import Kernels
from tests.oracle import kimi_k3
from tests.planner import measured
from tests.planner.measured import sliced, timing_of
from tests.support.hosts import ROOT

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", measured.MEASURED)
def test_predictions_are_as_near_the_measured_times_as_the_docs_say(name):
    errors = measured.errors(name)
    for case, error in zip(measured.WORKLOADS, errors, strict=True):
        assert abs(error or 0) < (0.1 if case in (8192, 115_000) else 0.25), case
    page = (ROOT / "docs/planning.md").read_text()
    assert measured.row(name, errors) in page, "run python -m tests.planner.measured"


@dataclass(frozen=True)
class Recorded(Axis):
    """Notes each collective, and answers as if the other ranks had sent zeros."""

    name: str = ""
    seen: list = field(default_factory=list)

    def _note(self, kind, x, rows=None):
        out = x if rows is None else x.new_zeros(rows, *x.shape[1:])
        if self.size > 1:
            self.seen.append(Collective(kind, self.name, max(x.nbytes, out.nbytes)))
        return out

    def sum(self, x):
        return self._note("all_reduce", x)

    def all_gather(self, x):
        return self._note("all_gather", x, self.size * len(x))

    def begin_all_gather(self, x):
        return lambda: self.all_gather(x)

    def reduce_scatter(self, x):
        return self._note("reduce_scatter", x, len(x) // self.size)

    def all_to_all(self, x, sent, received):
        return self._note("all_to_all", x, sum(received))

    def gather_columns(self, x):
        return self._note("gather", x.repeat(1, self.size))

    def broadcast(self, x, source):
        return x if self.rank else self._note("broadcast", x)  # once for all stages

    def send(self, x, target):
        self._note("send", x)

    def receive(self, x, source):
        x.zero_()


@dataclass(frozen=True)
class RecordedRanks(Recorded, Ranks):
    pass


def recorded_runner(folder, layout, stage, seen):
    data = Recorded(0, layout.data, name="data", seen=seen)
    pipeline = Recorded(stage, layout.pipeline, name="pipeline", seen=seen)
    ranks = RecordedRanks(0, layout.tensor, name="tensor", seen=seen, whole_experts=layout.expert)
    ranks = replace(ranks, data=data, pipeline=pipeline)
    root = Scope(Checkpoint(folder), Kernels(CPU), CPU, torch.float32)
    model = build_model(hub.read_config(str(folder)), root, lambda *_: None, ranks=ranks)[0]
    return ModelRunner(model, CachePools(model.cache_layout(64), 3, 3, CPU))


@pytest.mark.parametrize("family", ["glm5_next", "glm_moe_dsa", "llama", "k3"])
def test_the_collectives_are_those_that_a_rank_runs(checkpoint, tmp_path, monkeypatch, family):
    monkeypatch.setattr(token_split, "LEAST_TOKENS", 16)
    folder = kimi_k3.make(tmp_path, num_hidden_layers=4) if family == "k3" else checkpoint(family)
    chunk, kinds = Work([1] * 32, 0, [0], 0, False, UNREAD), set()
    decodes = [Work([1], 0, [slot], slot, True, UNREAD) for slot in range(3)]
    short = chunk._replace(tokens=[1] * 6)
    plans = [chunk], [chunk._replace(draw=None)], [short], [short._replace(draw=None)], decodes
    for layout in Layout(2), Layout(2, 2, 2, expert=True), Layout(1, 2), Layout(2, 1, 2):
        timing = timing_of(hub.read_config(str(folder)), layout, dtype="float32")

        def predicted(plan, stage, timing=timing):
            tokens, sampled = sum(len(w.tokens) for w in plan), sum(bool(w.draw) for w in plan)
            step = timing.blank._replace(tokens=tokens, sampled=sampled, decoding=plan[0].decoding)
            work = timing.work(step, stage)
            return Counter(x for times, x in work if type(x) is Collective for _ in range(times))

        for stage in range(layout.pipeline):
            runner = recorded_runner(folder, layout, stage, seen := [])
            for plan in plans:
                seen.clear()
                with torch.inference_mode():
                    runner.forward(plan)
                assert Counter(seen) == predicted(plan, stage), (layout, stage)
                kinds |= {x.kind for x in seen}
            if layout.data > 1:  # a group with less to do sends as much as the busiest
                seen.clear()
                with torch.inference_mode():
                    runner.forward([short], Padding(0, 26))
                busiest = predicted([chunk], stage).elements()
                assert Counter(x for x in seen if x.axis == "data") == Counter(
                    x for x in busiest if x.axis == "data"
                )
    assert len(kinds) == (7 if family.startswith("glm") else 6)


def test_the_link_model():
    cluster, gigabyte = Cluster(H100, 16), 10**9

    def us(kind, nodes, nbytes=gigabyte):
        return 1e6 * cluster.seconds(Collective(kind, "tensor", nbytes), nodes)

    link, network = 0.3375, 0.0375  # GB a millisecond
    assert us("all_reduce", "aa", 0) == pytest.approx(10)
    assert us("all_reduce", "a" * 8) == pytest.approx(10 + 2 * 875 / link)
    assert us("all_gather", "aabb") == pytest.approx(30 + 750 / 2 / network)
    assert us("all_to_all", "aabb") == pytest.approx(30 + 500 / network)
    assert us("send", "ab") == pytest.approx(30 + 1000 / network)


def test_only_the_collectives_that_cross_nodes_wait_for_the_network():
    document, slow = sliced("dsa-slice"), Cluster(H100, 4, network_gbit=1)

    def seconds(layout, nodes):
        return timing_of(document, layout, slow, nodes).prefill(8192).first_token

    stages = Layout(2, pipeline=2)
    sent = 4096 * 6144 * 2 / (0.75e9 / 8)  # each rank's half of the residual, once
    assert seconds(stages, "aabb") - seconds(stages, "aaaa") == pytest.approx(sent, rel=0.01)
    assert seconds(stages, "abab") > 20 * sent
    assert seconds(Layout(2, 2, expert=True), "aabb") > 20 * sent


def test_stages_overlap_only_a_lone_groups_prefill():
    document, tokens = sliced("dsa-slice", first_k_dense_replace=0), 16 * 8192
    one, two = timing_of(document), timing_of(document, Layout(pipeline=2))
    whole, staged = one.prefill(tokens).first_token, two.prefill(tokens)
    assert whole / 2 < staged.at_full_load < staged.first_token < 0.6 * whole
    assert whole < staged.beside_decodes < 1.02 * whole
    assert two.prefill(8192).first_token > one.prefill(8192).first_token
    assert 1 < two.step_seconds(8, 4096) / one.step_seconds(8, 4096) < 1.02
    groups = timing_of(document, Layout(1, 2, 2, expert=True)).prefill(tokens)
    assert groups.first_token == PROMPT_SECONDS + groups.beside_decodes > groups.at_full_load


def test_cached_tokens_and_many_chunks():
    timing = timing_of(sliced("kimi-slice"), chunk_size=2048)
    whole = timing.prefill(256 * 2048).first_token  # at fewer context lengths than it has chunks
    quarters = [timing.prefill(n * 2048, (n - 64) * 2048).first_token for n in (64, 128, 192, 256)]
    assert sum(quarters) == pytest.approx(whole, rel=0.002) and quarters == sorted(quarters)


def test_another_gpu_is_scaled_by_its_data_sheet_and_eager_steps_wait_for_the_host():
    def times(gpu, **settings):
        timing = timing_of(measured.LLAMA, cluster=Cluster(GPUS[gpu], 1), **settings)
        return timing.prefill(65536).first_token, timing.step_seconds(128, 32768)

    h100, h200, b200 = map(times, ("H100", "H200", "B200"))
    assert h100[0] / h200[0] == pytest.approx(1, abs=0.02)
    assert h100[1] / h200[1] == pytest.approx(4.8 / 3.35, rel=0.02)
    assert h100[0] / b200[0] == pytest.approx(2250 / 989, rel=0.02)
    graphs, eager = (timing_of(measured.LLAMA, enforce_eager=x) for x in (False, True))
    assert eager.step_seconds(1, 10) > 2 * graphs.step_seconds(1, 10)
