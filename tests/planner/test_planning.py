"""What `--dry-run` says of a cluster: its placement, its layouts and its recommendation."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

from disagg.cluster.placement import place
from disagg.common.errors import ConfigError
from disagg.common.layout import Layout
from disagg.common.settings import ServeConfig
from disagg.planner.fleets import TOKEN_SECONDS, best_fleets, request_rate
from disagg.planner.hardware import H100, Cluster
from disagg.planner.workers import Planner, Workload
from tests.planner.measured import LLAMA, glm_5, sliced
from tests.support.dry_run import dry_run
from tests.support.service import disagg

GLM_5 = glm_5()
SMALL_MOE = sliced("dsa-slice", num_hidden_layers=4, first_k_dense_replace=1, n_routed_experts=512)


@pytest.fixture
def config_of(tmp_path):
    def write(document, **settings):
        (tmp_path / "config.json").write_text(json.dumps(document))
        return ServeConfig(str(tmp_path), **settings)

    return write


def numbers(pattern, text):
    return [float(x.replace(",", "")) for x in re.findall(pattern, text, re.M)]


def test_glm_5_on_16_h100s_holds_four_times_what_tensor_parallelism_does(config_of, capsys):
    def tokens(**settings):
        config = config_of(GLM_5, kv_cache_dtype="fp8", prefill=0, **settings)
        assert dry_run(config, gpu_type="H100", request_tokens=115_000)
        assert config.ranks("decode") == 16
        return numbers(r"(?:for|hold) ([\d,]+) tokens", capsys.readouterr().out)[-1]

    assert 332_000 < (replicated := tokens(tensor_parallel=16)) < 333_000
    groups = dict(tensor_parallel=2, expert_parallel=True)
    assert tokens(data_parallel=4, pipeline_parallel=2, **groups) > 4 * replicated
    assert tokens(data_parallel=8, chunk_size=4096, **groups) > 4 * replicated


def test_the_command_recommends_flags_that_fit(config_of):
    folder = config_of(SMALL_MOE).model
    result = disagg("serve", folder, "--dry-run", "--gpus", 4, "--gpu-type", "h200")
    assert result.returncode == 0 and "scaled by the H200's data sheet" in result.stdout
    table, rest = result.stdout.split("recommended: ")
    assert "first token" in table and "DP2 x TP2 + EP" in table and "GB/s" in table
    assert "predictions, not measurements" in rest
    flags, planned = rest.split("\n\n", 1)
    words = re.findall(r"--(\S+)(?: (\d+))?", flags)
    given = {name.replace("-", "_"): value or True for name, value in words}
    config = ServeConfig.load(None, dict(given, model=folder))
    assert not place(config, Cluster(H100, 4).nodes()).warnings
    assert f"  {config.layout('decode')} on 1 node" in planned and "does not fit" not in planned
    refused = disagg("serve", folder, "--gpus", 4)
    assert refused.returncode == 1 and "--gpus is for --dry-run" in refused.stderr


def test_the_layouts_that_are_listed():
    def layouts(document, cluster):
        planner = Planner(document, ServeConfig("m"), cluster, Workload(8192, 1024))
        return [str(worker.layout) for worker in planner.workers("decode")]

    assert layouts(LLAMA, Cluster(H100, 3)) == ["TP1", "TP2", "PP2", "PP3"]
    # 113 GiB of weights. Of two stages, the second would have two layers of experts in 79 GiB.
    assert layouts(SMALL_MOE, Cluster(H100, 2)) == ["TP2", "TP2 + EP", "DP2 + EP"]
    assert layouts(SMALL_MOE, Cluster(H100, 1)) == []


def test_the_best_fleets():
    def fleets(workload, cluster=Cluster(H100, 4)):  # noqa: B008
        planner = Planner(LLAMA, ServeConfig("m"), cluster, workload)
        workers = planner.workers("decode")
        return best_fleets(planner, workers, workers), workers

    (best, other), workers = fleets(Workload(8192, 1024))
    assert sorted(bool(fleet.prefills) for fleet in (best, other)) == [False, True]
    assert best.requests_per_second >= other.requests_per_second
    for prefills, first, decodes, second, rate in best, other:
        assert prefills * first.layout.ranks + decodes * second.layout.ranks <= 4
        assert first.prefill.first_token <= 2 * min(w.prefill.first_token for w in workers)
        assert rate <= (prefills or decodes) / first.prefill.at_full_load

    def prefill_gpus(workload):
        (fleet,) = (fleet for fleet in fleets(workload)[0] if fleet.prefills)
        return fleet.prefills * fleet.prefill.layout.ranks

    assert prefill_gpus(Workload(32768, 16)) > prefill_gpus(Workload(256, 4096))
    (apart, _), _ = fleets(Workload(8192, 1024), Cluster(H100, 4, 1, network_gbit=10**4))
    assert apart.prefill.layout.tensor == apart.decode.layout.tensor == 1
    (alone,), _ = fleets(Workload(8192, 1024), Cluster(H100, 1))
    assert (alone.prefills, alone.decodes) == (0, 1)


def test_a_workers_rates():
    planner = Planner(LLAMA, ServeConfig("m"), Cluster(H100, 1), Workload(8192, 1000, 6400))
    worker = planner.worker(planner.memory_plan(Layout(), "decode", None), ["a"])
    assert worker.moved_bytes == (8192 - 6400) * 32 * 2 * 8 * 128 * 2
    assert worker.kv_bandwidth == worker.moved_bytes / worker.prefill.at_full_load
    assert worker.requests == worker.cache_tokens // 9192
    assert worker.step_seconds(worker.requests) < TOKEN_SECONDS  # so its cache is the limit
    full = worker.requests / (1000 * worker.step_seconds(worker.requests))
    assert request_rate(worker, 0) == pytest.approx(full)
    # Each request costs the others 10 ms a token, so four fit in 50 ms beside a step.
    assert request_rate(worker, 10) == pytest.approx(4 / (1000 * worker.step_seconds(4) + 40))


def test_it_places_the_fleet_as_serve_does(config_of, capsys):
    assert dry_run(config_of(LLAMA, tensor_parallel=8), gpus=8)
    printed = capsys.readouterr().out
    assert "both prefills and decodes" in printed and "prefill: workers" not in printed
    with pytest.raises(ConfigError, match=r"2 workers do not fit on 8 GPUs.* --prefill 0"):
        dry_run(config_of(LLAMA, tensor_parallel=8, prefill=1), gpus=8)
    assert dry_run(config_of(LLAMA, tensor_parallel=8), gpus_per_node=4)
    printed = capsys.readouterr().out
    assert "span nodes" in printed and printed.count("TP8 on 2 nodes") == 2
    assert dry_run(config_of(LLAMA, tensor_parallel=2, ray_address="auto", pools=True))
    assert not dry_run(config_of(SMALL_MOE), gpus=1)
    assert "no layout fits on 1 x H100" in capsys.readouterr().out


def test_by_default_the_gpus_are_this_machines(config_of, capsys, monkeypatch):
    gpu = SimpleNamespace(name="NVIDIA H200", total_memory=40 << 30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    # 15 GiB of weights fit the GPU, but not once for each worker.
    assert dry_run(config_of(LLAMA, prefill=0)) and "H200's" in capsys.readouterr().out
    assert not dry_run(config_of(LLAMA))
    assert "with 0.5 of a GPU a rank" in (printed := capsys.readouterr().out)
    assert numbers(r"^    memory +([\d.]+) GiB", printed) == [20, 20] and "predicted" not in printed
    assert dry_run(config_of(LLAMA, ray_address="auto")) and dry_run(config_of(LLAMA), gpus=2)


def test_what_the_times_leave_out_is_said_and_a_warning_comes_once(config_of, capsys, caplog):
    assert dry_run(config_of(SMALL_MOE | dict(novelty=1), host_cache_gib=8), gpus=2)
    assert "the times leave out --host-cache-gib" in capsys.readouterr().out
    assert caplog.text.count("novelty") == 1
    assert dry_run(config_of(LLAMA, device="cpu", cache_tokens=8192), gpu_memory=64)
    assert "predict" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "options", "named"),
    [
        ({}, dict(gpus=0), "--gpus must be a positive number"),
        ({}, dict(gpus=10**6), "--gpus must be at most 1,024"),
        ({}, dict(network_gbit=float("inf")), "--network-gbit"),
        ({}, dict(gpu_type="T4"), "--gpu-type must be one of H100, H200"),
        ({}, dict(cached_tokens=8192), "--cached-tokens must be below the 8,192"),
        (dict(device="cpu"), dict(gpus=8), "--gpus is not for --device cpu"),
        (dict(decode=10**12), {}, "at most 1,024 ranks"),
    ],
)
def test_bad_input_is_named(config_of, settings, options, named):
    with pytest.raises(ConfigError, match=named):
        dry_run(config_of(LLAMA, **settings), **options)
