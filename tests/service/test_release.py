"""What a new user gets: weights from the hub, the demo, and an installed copy."""

import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from disagg.cluster.spec import WorkerSpec
from disagg.common import hub
from disagg.common.credentials import ClusterCredentials
from disagg.common.settings import ServeConfig
from tests.support.hub import require_on_hub
from tests.support.service import disagg, serving

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_with_pools_only_the_workers_fetch_the_weights(smollm2, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    require_on_hub(smollm2)  # the fixture may have found it in the usual cache
    folder = hub.locate(smollm2, weights=False)
    assert (folder / "tokenizer.json").exists() and not list(folder.glob("*.safetensors"))
    config = ServeConfig(smollm2, ray_address="auto", pools=True)
    spec = WorkerSpec("decode-0", "decode", config, folder, {}, ClusterCredentials())
    assert hub.weight_files(spec.local_folder()) == [folder / "model.safetensors"]


def test_the_demo(smollm2):
    result = disagg("demo")
    assert result.returncode == 0, result
    for shown in ("Paris", "transfer", "bytes of cache moved", "ok       against transformers"):
        assert shown in result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_from_another_folder(checkpoint, tmp_path, source):
    if source == "wheel":
        build = [sys.executable, "-m", "build", "--no-isolation"]  # the other case is isolated
        subprocess.run([*build, "-o", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+file://{ROOT}"
    else:
        pytest.skip("this is not a git checkout")
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-deps", package], check=True)
    # Borrow the dependencies. A folder added this way does not bring its editable installs.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    where = [home / "bin/python", "-c", "import disagg_kernels as k; print(k.__file__)"]
    assert str(home) in subprocess.check_output(where, cwd=tmp_path, text=True)
    with serving(checkpoint("glm5_next"), command=[home / "bin/disagg"], cwd=tmp_path) as service:
        assert service.client.generate([1, 2, 3], max_tokens=4).usage.transferred_tokens == 3
