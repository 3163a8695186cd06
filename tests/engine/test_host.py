"""What start-up makes of its machine: the device, and the memory that its cgroup leaves."""

import psutil
import pytest
import torch

from disagg.common.errors import ConfigError
from disagg.common.host_memory import available_memory
from disagg.engine.startup import builder


def test_a_gpu_that_torch_cannot_use_is_an_error_unless_the_cpu_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(builder, "GPU_FILES", [f"{tmp_path}/nvidia[0-9]*"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert builder.choose_device("auto").type == "cpu"
    (tmp_path / "nvidia3").touch()
    with pytest.raises(ConfigError, match=r"nvidia3\) that PyTorch .* cannot use"):
        builder.choose_device("auto")
    assert builder.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert builder.choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (  # a service below a limited slice
            "0::/jobs/mine",
            {
                "jobs/mine/memory.max": "max",
                "jobs/mine/memory.stat": "anon 1",
                "jobs/memory.max": "1000",
                "jobs/memory.stat": "anon 250\nfile 700\nshmem 50",
            },
        ),
        (  # a cgroup v1 container, which sees its own group at the root
            "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
            {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": "total_rss 300"},
        ),
    ],
)
def test_available_memory_is_the_cgroups(tmp_path, own, files):
    assert available_memory(tmp_path) == pytest.approx(psutil.virtual_memory().available, rel=0.5)
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_memory(tmp_path) == 700
