"""What a new user gets: trained weights, the demo, and an installed copy."""

import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import transformers

from disagg.cluster.placement import Share
from disagg.cluster.spec import WorkerSpec
from disagg.common import hub
from disagg.common.credentials import ClusterCredentials
from disagg.common.settings import ServeConfig
from tests.support.service import disagg, serving

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


def test_smollm2_says_what_transformers_says():
    folder = hub.locate(SMOLLM2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    questions = [
        "What is the capital of France?",
        "Write 你好 and an emoji.",
        "Count: " + "one two " * 300,
    ]
    with serving(SMOLLM2, "--device", "cpu") as service:
        for prompt in [*([{"role": "user", "content": q}] for q in questions), "Once upon a time"]:
            if isinstance(prompt, str):
                inputs = tokenizer(prompt, return_tensors="pt")
            else:
                inputs = tokenizer.apply_chat_template(
                    prompt, add_generation_prompt=True, return_tensors="pt"
                )
            length = inputs["input_ids"].shape[1]
            expected = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, length:]
            completion = service.client.generate(prompt, temperature=0, max_tokens=40)
            assert completion.token_ids == expected.tolist()
            assert completion.text == tokenizer.decode(expected, skip_special_tokens=True)
            assert completion.usage.transferred_tokens == length


def test_with_pools_only_the_workers_fetch_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    folder = hub.locate(SMOLLM2, weights=False)
    assert (folder / "tokenizer.json").exists() and not list(folder.glob("*.safetensors"))
    config = ServeConfig(SMOLLM2, ray_address="auto", pools=True)
    spec = WorkerSpec("decode-0", "decode", config, folder, Share(0, 1), ClusterCredentials())
    assert hub.weight_files(spec.local_folder()) == [folder / "model.safetensors"]


def test_the_demo():
    result = disagg("demo")
    assert result.returncode == 0, result
    for shown in ("Paris", "transfer", "bytes of cache moved", "ok       against transformers"):
        assert shown in result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_from_another_folder(checkpoint, tmp_path, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+file://{ROOT}"
    else:
        pytest.skip("this is not a git checkout")
    home = tmp_path / "venv"
    venv.create(home, with_pip=True)
    subprocess.run([home / "bin/pip", "install", "-q", "--no-deps", package], check=True)
    # Borrow the dependencies. A folder added this way does not bring its editable installs.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    where = [home / "bin/python", "-c", "import disagg_kernels as k; print(k.__file__)"]
    assert str(home) in subprocess.check_output(where, cwd=tmp_path, text=True)
    with serving(checkpoint("glm5_next"), command=[home / "bin/disagg"], cwd=tmp_path) as service:
        assert service.client.generate([1, 2, 3], max_tokens=4).usage.transferred_tokens == 3
