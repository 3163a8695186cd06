"""The host and disk tiers of one engine: warm equals cold, and damage is only a miss."""

import errno
import os
import threading
from types import SimpleNamespace

import pytest
import torch

from disagg.common.errors import ConfigError
from disagg.common.settings import EngineConfig, ServeConfig
from disagg.engine.request import Failed
from disagg.engine.startup import tiers
from disagg.kv_cache import staging
from disagg.kv_cache.disk import DiskStore
from tests.oracle import kimi_k3
from tests.oracle.tiny_models import FAMILIES, prompt
from tests.support.engines import (
    count,
    empty_the_device,
    ids,
    make_engine,
    poison,
    request,
    run,
    set_overlap,
)

PROMPT = prompt(71)
FP8, DRAFTS = dict(kv_cache_dtype="fp8"), dict(speculative_tokens=2)


def assert_same(ours, theirs):
    assert ids(ours) == ids(theirs)
    assert [t.logprob for t in ours] == pytest.approx([t.logprob for t in theirs], abs=1e-3)


def ask(engine, tokens=PROMPT, **fields):
    """The reply, and the tokens that were found cached."""
    (reply,) = run(engine, [asked := request(tokens, 3, **fields)])
    engine.settle()
    return reply, asked.cached


def to_the_host(engine):
    empty_the_device(engine)
    poison(engine.runner.cache)


def hits(engine, tier):
    return count(engine, "prefix_hit_tokens_total", tier=tier)


def misses(engine, reason):
    return count(engine, "prefix_miss_tokens_total", reason=reason)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", FP8),
        ("glm5_next", FP8 | DRAFTS),
        ("deepseek_v32", FP8 | dict(host_cache_gib=1)),
    ],
    ids=str,
)
def test_each_tier_gives_what_the_device_did(
    checkpoint, drafting, device, tmp_path, family, settings
):
    folder = (drafting if "speculative_tokens" in settings else checkpoint)(family)
    settings = settings | dict(device=device.type, prefix_cache_dir=str(tmp_path))
    engine = make_engine(folder, **settings)
    (cold, _), (warm, _) = ask(engine), ask(engine)
    to_the_host(engine)
    reply, cached = ask(engine)
    assert_same(reply, warm)
    assert cached == hits(engine, "host") == 64
    engine.close()
    restarted = make_engine(folder, **settings)
    reply, cached = ask(restarted)
    assert_same(reply, warm)
    assert cached == hits(restarted, "disk") == 64
    if "kv_cache_dtype" not in settings:  # a cold chunk attends to its own keys before rounding
        assert_same(warm, cold)


def test_kimi_k3_from_each_tier(device, tmp_path):
    folder = kimi_k3.make(tmp_path / "model")
    settings = dict(device=device.type, prefix_cache_dir=str(tmp_path / "cache"))
    cold, _ = ask(engine := make_engine(folder, **settings))
    to_the_host(engine)
    assert_same(ask(engine)[0], cold)
    engine.close()
    assert_same(ask(restarted := make_engine(folder, **settings))[0], cold)
    assert hits(engine, "host") == hits(restarted, "disk") == 64


def test_units_larger_than_a_piece_move_in_parts(checkpoint, device, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "PIECE_BYTES", 3008)
    settings = dict(device=device.type, prefix_cache_dir=str(tmp_path))
    engine = make_engine(checkpoint("glm5_next"), **settings)
    assert min(engine.scheduler.prefixes.tiers.unit_bytes) > 3008
    cold, _ = ask(engine)
    to_the_host(engine)
    assert_same(ask(engine)[0], cold)
    engine.close()
    engine = make_engine(checkpoint("glm5_next"), **settings)
    assert_same(ask(engine)[0], cold)
    assert hits(engine, "disk") == 64


@pytest.mark.parametrize("overlap", [False, True])
def test_conversations_four_times_the_cache_are_computed_once(checkpoint, device, overlap):
    settings = dict(cache_tokens=128, state_checkpoints=2, device=device.type)
    engine = make_engine(checkpoint("glm5_next"), **settings)
    set_overlap(engine, overlap)
    for length in (70, 86):
        asked = [request(prompt(102, seed=n)[:length], 2) for n in range(8)]
        replies = run(engine, asked)
    assert [r.cached for r in asked] == [64] * 8 and misses(engine, "new") == 8 * (70 + 22)
    cold = make_engine(checkpoint("glm5_next"), no_prefix_cache=True, device=device.type)
    expected = run(cold, [request(r.tokens[:86], 2) for r in asked])
    for ours, theirs in zip(replies, expected, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v32", {}),
        ("glm5_next", {}),
        ("glm5_next", DRAFTS),
        ("llama", dict(prefix_cache_host_gib=0)),
    ],
    ids=str,
)
def test_a_burst_is_not_computed_twice(checkpoint, drafting, device, family, settings):
    """It is swapped if there is a host tier, and else admitted only as it can finish."""
    folder = (drafting if "speculative_tokens" in settings else checkpoint)(family)

    def burst():
        return [request(prompt(13 + n, seed=n), 24) for n in range(5)]

    cramped = make_engine(folder, cache_tokens=96, device=device.type, **settings)
    set_overlap(cramped, cramped.overlap)
    expected = run(make_engine(folder, device=device.type, **settings), burst())
    for ours, theirs in zip(run(cramped, burst()), expected, strict=True):
        assert_same(ours, theirs)
    assert count(cramped, "recomputed_tokens_total") == 0
    assert bool(cramped.scheduler.preemptions) == ("prefix_cache_host_gib" not in settings)


def test_tokens_that_are_computed_again_are_counted(checkpoint):
    engine = make_engine(checkpoint("llama"), cache_tokens=32, no_prefix_cache=True)
    engine.scheduler.forecast.tokens = 0
    run(engine, [request(prompt(16), 3), request(prompt(16), 3)])
    assert (count(engine, "preemptions_total"), count(engine, "recomputed_tokens_total")) == (1, 16)


def test_a_slow_load_holds_up_no_other_request(checkpoint, monkeypatch):
    engine, release = make_engine(checkpoint("glm5_next")), threading.Event()
    cold, _ = ask(engine)
    to_the_host(engine)
    load = staging.Lane.load
    monkeypatch.setattr(staging.Lane, "load", lambda *args: (release.wait(60), load(*args)))
    slow, other = request(PROMPT, 3), request(prompt(20, seed=1), 3)
    engine.scheduler.add(slow), engine.scheduler.add(other)
    while other.output_length < 3:
        list(engine.step())
    assert slow in engine.scheduler.admitted and not slow.output_length
    # Once it is cancelled, nobody gets its pages or slot until the copy has ended.
    written, slot = set(slow.pages[:4]), slow.slot
    engine.scheduler.remove(slow)
    engine.scheduler.add(late := request(prompt(90, seed=2), 3))
    list(engine.step())
    assert late.pages and not written & set(late.pages) and late.slot != slot
    engine.scheduler.remove(late)
    release.set()
    engine.settle()
    assert_same(ask(engine)[0], cold)


def test_a_tier_slower_than_prefill_is_passed_over_until_it_is_tried_again(checkpoint):
    engine = make_engine(checkpoint("llama"))
    ask(engine)
    to_the_host(engine)
    speeds = engine.scheduler.prefixes.tiers.speeds
    speeds.record_prefill(1000, 1e-3)
    speeds.seconds_a_byte["host"] = 1.04 * 16e-6 / engine.runner.cache.layout.page_bytes
    assert ask(engine)[1] == 0 and misses(engine, "slower") == 64
    to_the_host(engine)
    assert ask(engine)[1] == 64


def test_each_miss_has_its_reason(checkpoint):
    engine = make_engine(checkpoint("glm5_next"), prefix_cache_host_gib=0)
    ask(engine), ask(engine, PROMPT[:40] + prompt(9, seed=1))
    to_the_host(engine)
    ask(engine)
    assert [misses(engine, r) for r in ("new", "no_snapshot", "evicted")] == [71 + 17 + 7, 32, 64]


def test_what_gave_non_finite_logits_leaves_every_tier(checkpoint, tmp_path):
    engine = make_engine(checkpoint("glm5_next"), prefix_cache_dir=str(tmp_path))
    cold, _ = ask(engine)
    poison(engine.runner.cache)
    assert isinstance(ask(engine)[0][0], Failed) and not files(tmp_path)
    assert ask(engine) == (cold, 0)


def files(root, pattern="*.*"):
    return sorted(root.glob(f"*/{pattern}"))


@pytest.fixture
def restart(checkpoint, tmp_path):
    """Starts an engine on one disk folder, after closing the last."""
    engines = []

    def start(seed=0, **settings):
        if engines:
            engines.pop().close()
        folder = checkpoint("kimi_linear", seed)
        engines.append(make_engine(folder, prefix_cache_dir=str(tmp_path), **settings))
        return engines[0]

    return start


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file, other: flip(file, -1),
        lambda file, other: flip(file, 8),
        lambda file, other: os.truncate(file, 200),
        lambda file, other: file.unlink(),
        lambda file, other: file.write_bytes(other.read_bytes()),
    ],
    ids=["payload", "version", "torn", "gone", "another entry"],
)
def test_a_damaged_entry_is_a_miss_and_is_written_again(restart, tmp_path, damage):
    cold, _ = ask(restart())
    engine = restart()
    damage(*files(tmp_path, "*.page")[:2])
    reply, cached = ask(engine)
    assert_same(reply, cold)
    assert cached == 0 and misses(engine, "damaged") > 0
    assert ask(restart())[1] == 64


def test_entries_are_private_to_their_user_model_and_salt(restart, checkpoint, tmp_path):
    ask(restart(), salt="a")
    (folder,) = tmp_path.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {file.stat().st_mode & 0o777 for file in files(tmp_path)} == {0o600}
    assert ask(restart(seed=1), salt="a")[1] == 0
    engine = restart()
    assert [ask(engine, salt=salt)[1] for salt in ("b", "a")] == [0, 64]
    beside = make_engine(checkpoint("kimi_linear"), prefix_cache_dir=str(tmp_path))
    assert beside.runner.mover.disk.path != folder == engine.runner.mover.disk.path


def test_the_disk_keeps_the_latest_within_its_limit(restart, tmp_path):
    engine = restart()
    ask(engine)
    limit = 2.5 * engine.scheduler.prefixes.tiers.disk.nbytes
    engine = restart(prefix_cache_disk_gib=limit / 2**30)
    for seed in (1, 2, 3):
        ask(engine, prompt(71, seed=seed))
        assert sum(file.stat().st_size for file in files(tmp_path)) <= limit
    engine = restart()
    assert [ask(engine, prompt(71, seed=seed))[1] for seed in (3, 2, 0)] == [64, 64, 0]


def test_a_full_disk_costs_no_request(restart, tmp_path, monkeypatch, caplog):
    def full(store, name, flags):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    engine = restart()
    with monkeypatch.context() as patch:
        patch.setattr(DiskStore, "_open", full)
        cold, _ = ask(engine)
        to_the_host(engine)
        assert_same(ask(engine)[0], cold)
    assert caplog.text.count("No space left") == 1
    assert not files(tmp_path) and count(engine, "prefix_cache_bytes", tier="disk") == 0
    ask(engine)
    assert ask(restart())[1] == 64


def test_the_default_host_tier_is_a_share_for_each_rank_of_the_node(monkeypatch, tmp_path):
    monkeypatch.setattr(tiers, "available_memory", lambda: 96 << 30)
    monkeypatch.setattr(tiers, "glob", lambda pattern: [pattern] * 8)
    monkeypatch.setattr(tiers, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=192 << 30))
    gpu = torch.device("cuda")
    assert [tiers.host_budget(EngineConfig("m"), gpu, s) for s in (1, 0.5)] == [4 << 30, 2 << 30]
    with pytest.raises(ConfigError, match=r"97 is for each rank, and 96\.0 GiB"):
        tiers.host_budget(EngineConfig("m", prefix_cache_host_gib=97), gpu, 1)

    # A pod with one of eight GPUs, beside their switch and the server's own display.
    devices = [*[("0x10de", "0x030200")] * 8, ("0x10de", "0x068000"), ("0x1a03", "0x030000")]
    for number, (vendor, kind) in enumerate(devices):
        (device := tmp_path / str(number)).mkdir()
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(tiers, "glob", lambda pattern: [pattern])
    for limit, expected in ((192, 8), (12, 4)):
        monkeypatch.setattr(tiers, "available_memory", lambda gib=limit: gib << 30)
        assert tiers.host_budget(EngineConfig("m"), gpu, 1) == expected << 30


def test_a_disk_tier_that_cannot_work_is_refused(checkpoint, tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"--prefix-cache-dir .*file: File exists"):
        make_engine(checkpoint("llama"), prefix_cache_dir=str(file))
    with pytest.raises(ConfigError, match="raise --prefix-cache-host-gib"):
        make_engine(checkpoint("llama"), prefix_cache_dir=str(tmp_path), prefix_cache_host_gib=1e-9)
    with pytest.raises(ConfigError, match="--no-prefix-cache"):
        ServeConfig("m", prefix_cache_dir=str(tmp_path), no_prefix_cache=True)
