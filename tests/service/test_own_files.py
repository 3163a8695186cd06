"""What a service imports, and what it keeps on disk."""

import os
import shutil
import signal
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from disagg.launcher.local_secret import own_secret
from tests.support.service import alive, serving, wait_for

MODULES = "psutil", "xxhash", "typer", "yaml", "numpy", "torch", "ray", "safetensors", "shutil"


@pytest.fixture
def temporary():
    """Its path is short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def test_a_checkpoint_runs_no_code_and_a_killed_service_leaves_no_file(
    checkpoint, tmp_path, temporary
):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    for name in MODULES:
        (folder / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'a').write(__name__)")
    # `export PYTHONPATH=$PYTHONPATH:...` leaves an empty entry, which is the working folder.
    path = os.pathsep + os.environ.get("PYTHONPATH", "")
    environment = dict(PYTHONPATH=path, TMPDIR=str(temporary))
    with serving(".", "--prefill", 0, cwd=folder, **environment) as service:
        assert len(service.client.generate([1, 2], max_tokens=2).token_ids) == 2
        (kept,) = temporary.iterdir()
        assert stat.S_IMODE(kept.stat().st_mode) == 0o700
        assert own_secret(service.http_address)
        started = service.descendants()
        service.process.kill()
        service.process.wait()
        wait_for(lambda: not alive(started), 40)
    assert not (tmp_path / "ran").exists(), (tmp_path / "ran").read_text()
    assert not list(temporary.iterdir()) and not own_secret(service.http_address)


@pytest.mark.faults
def test_status_names_a_full_temporary_folder(checkpoint, temporary):
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", temporary]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        with serving(checkpoint("llama"), "--prefill", 0, TMPDIR=str(temporary)) as service:
            with pytest.raises(OSError, match="No space"):
                (temporary / "filler").write_bytes(bytes(16 << 20))
            os.kill(service.workers()["decode-0"]["pid"], signal.SIGKILL)
            wait_for(lambda: "is full (TMPDIR)" in str(service.workers()["decode-0"]["error"]), 60)
            (temporary / "filler").unlink()
            service.wait_until_idle()
    finally:
        subprocess.run(["umount", "--lazy", temporary], check=True)
