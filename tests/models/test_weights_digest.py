import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from disagg.common.errors import ModelError
from disagg.common.layout import Layout
from disagg.distributed.process_group import ProcessGroup, Rendezvous
from disagg.models.checkpoint import Checkpoint
from disagg.models.loader import load_model
from disagg.models.weights_digest import WeightFile
from disagg_kernels.backends import Kernels
from tests.oracle import quantized_models

CPU, NAMES, SHAPE = torch.device("cpu"), list("abcdef"), (300, 1001)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("disagg.models.weights_digest._BLOCK_BYTES", 100_000)
    monkeypatch.setattr("disagg.models.weights_digest._TASK_BYTES", 4_000_000)
    (folder := tmp_path / "model").mkdir()
    torch.manual_seed(0)
    save_file({name: torch.randn(SHAPE) for name in NAMES}, folder / "model.safetensors")
    return folder


def flip(folder, from_end):
    """Changes one bit in place, and sets the modification time back."""
    before = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(-from_end, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-from_end, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def digest(folder, names=NAMES, **options):
    checkpoint = Checkpoint(folder, **options)
    for name in names:
        checkpoint.read(name, SHAPE)
    return checkpoint.digest(), checkpoint.unread()


def on_ranks(*reads):
    """Each rank reads its (folder, names), in a thread."""
    first = Rendezvous.first(Layout(len(reads)), "127.0.0.1", 60)

    def run(rank):
        group = ProcessGroup(first._replace(rank=rank), CPU)
        return digest(*reads[rank], all_gather=group.all_gather_text)

    with ThreadPoolExecutor(len(reads)) as threads:
        return list(threads.map(run, range(len(reads))))


def test_any_changed_bit_changes_the_digest(folder):
    size = len(NAMES) * 4 * SHAPE[0] * SHAPE[1]
    places = [1, size, size - 99_999, size - 100_000, *random.Random(0).sample(range(1, size), 30)]
    seen = {digest(folder)[0]}
    for place in places:
        flip(folder, place)
        seen.add(digest(folder)[0])
    assert len(seen) == 1 + len(places)


@pytest.mark.parametrize("reads", [("abcdef",) * 3, ("abc", "def"), ("abc", "ad", "aef", "")])
def test_the_digest_is_the_same_whatever_each_rank_reads(folder, tmp_path, reads):
    alone = digest(folder)
    assert on_ranks(*((folder, names) for names in reads)) == [alone] * len(reads)
    copies = [shutil.copytree(folder, tmp_path / str(rank)) for rank in range(len(reads))]
    assert on_ranks(*zip(copies, reads, strict=True)) == [alone] * len(reads)


def test_the_ranks_of_a_host_hash_each_tensor_once(folder, monkeypatch):
    hashed = []
    monkeypatch.setattr(WeightFile, "hash_tensors", lambda _, names: hashed.extend(names) or {})
    on_ranks(*[(folder, NAMES)] * 4)
    assert sorted(hashed) == NAMES


def test_a_host_with_another_copy_is_noticed(folder, tmp_path):
    flip(other := shutil.copytree(folder, tmp_path / "other"), 5000)
    with pytest.raises(ModelError, match="copies of the checkpoint differ, in tensor f"):
        on_ranks((folder, NAMES), (other, NAMES))
    assert on_ranks((folder, "abc"), (other, "def"))[0] == digest(other) != digest(folder)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_file_that_changes_during_the_load_fails_it(folder, tmp_path, in_place):
    other = shutil.copytree(folder, tmp_path / "other")
    checkpoint = Checkpoint(folder)
    checkpoint.read("f", SHAPE)
    flip(folder if in_place else other, 5000)
    if not in_place:
        (other / "model.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match="changed while it was being loaded"):
        checkpoint.digest()


@pytest.mark.parametrize("family", ["llama", "deepseek_v32", "kimi_linear", "block"])
def test_a_loaded_model_does_not_follow_its_files(checkpoint, tmp_path, family):
    if family == "block":
        folder, _ = quantized_models.make(checkpoint("deepseek_v32"), tmp_path, family)
    else:
        folder = shutil.copytree(checkpoint(family), tmp_path / family)
    loaded = load_model(folder, CPU, torch.float32, Kernels(CPU))
    with open("/proc/self/maps") as maps:
        assert loaded.model and str(folder) not in maps.read()
