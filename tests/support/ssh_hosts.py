"""Two hosts with sshd on loopback addresses, and a laptop to run `ray up` from."""

import contextlib
import os
import shutil
import site
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.hosts import QUIET_RAY, ROOT, apart, running, write_quiet_ray
from tests.support.service import wait_for

HEAD, WORKER = "127.0.0.2", "127.0.0.3"
HOME = "/mnt/home"


class SshHosts:
    def __init__(self, folder):
        self.folder, self.key, self.hosts = folder, folder / "key", {}
        for key in (self.key, folder / "host-key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        write_quiet_ray(folder / "bin")
        (folder / f"bin/python3.{sys.version_info.minor}").symlink_to(
            os.path.realpath(sys.executable)
        )
        (folder / "passwd").write_text(
            f"root:*:0:0::{HOME}:/bin/bash\nsshd:*:105:65534::/run/sshd:/bin/false\n"
        )
        self._path = f"{folder}/bin:/usr/bin:/bin:/usr/sbin"

    def home(self, address):
        return self.folder / address / "home"

    def start(self, address):
        """With no index to reach, its pip finds the dependencies installed, and disagg not."""
        offline = dict(PIP_NO_INDEX=1, PIP_NO_BUILD_ISOLATION=0, PYTHONPATH=self._dependencies())
        variables = QUIET_RAY | offline | dict(PATH=self._path, HF_HUB_OFFLINE=1)
        variables["RAY_gcs_rpc_server_reconnect_timeout_s"] = 20  # a host's wait for a lost head
        options = [
            f"ListenAddress={address}:22",
            f"AuthorizedKeysFile={self.key}.pub",
            "StrictModes=no",
            "PidFile=none",
            "SetEnv=" + " ".join(f"{name}={value}" for name, value in variables.items()),
        ]
        sshd = [shutil.which("sshd"), "-De", "-f", "/dev/null", "-h", self.folder / "host-key"]
        login_limit = ["prlimit", "--nofile=1024:"]
        command = self._on(address, [*login_limit, *sshd, *(f"-o{option}" for option in options)])
        return running(command, self.folder / f"{address}.log")

    def ray(self, *arguments):
        """On the laptop, from the project's root."""
        command = self._on("laptop", ["env", "-C", ROOT, "ray", *arguments])
        environment = QUIET_RAY | dict(HOME=HOME, PATH=self._path, PYTHONDONTWRITEBYTECODE="1")
        with running(command, self.folder / "ray.log", env=environment) as ray:
            ray.process.wait()
        output = ray.output()
        ray.log.unlink()
        return ray.process.returncode, output

    def _on(self, name, command):
        self.home(name).mkdir(parents=True, exist_ok=True)
        (self.folder / name / "sshd").mkdir(exist_ok=True)
        if not (profile := self.home(name) / ".bashrc").exists():
            profile.write_text(f"export PATH={self._path}\n")
        mounts = {HOME: self.home(name), "/etc/passwd": self.folder / "passwd"}
        return apart(
            self.folder / name, mounts | {"/run/sshd": self.folder / name / "sshd"}, command
        )

    def _dependencies(self):
        if not (links := self.folder / "dependencies").exists():
            links.mkdir()
            places = [*site.getsitepackages(), *(p for p in sys.path if p.endswith("-packages"))]
            for entry in (entry for place in places for entry in Path(place).glob("*")):
                ours = "disagg" in entry.name or entry.name.split("-")[0] == "pip"
                if not ours and not (links / entry.name).exists():
                    (links / entry.name).symlink_to(entry)
        return links


def is_listening(address, port):
    with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=2):
        return True
    return False


@contextlib.contextmanager
def ssh_hosts(folder):
    rig = SshHosts(folder)
    with contextlib.ExitStack() as stack:
        for address in (HEAD, WORKER):
            rig.hosts[address] = stack.enter_context(rig.start(address))
            wait_for(lambda address=address: is_listening(address, 22), 20)
        yield rig
