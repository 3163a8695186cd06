"""Runs a pod's containers as local processes, with their commands, variables and volumes.

It stands in for the kubelet, and for the variables that KubeRay adds. The image is this
interpreter, and a pod's address is one of loopback's.
"""

import base64
import contextlib
import re
import ssl
import urllib.request

from disagg.cluster.ray import cleanup
from tests.support.hosts import QUIET_RAY, apart, running, write_program, write_quiet_ray
from tests.support.service import alive, user_environment
from tests.support.ssh_hosts import is_listening


class Node:
    """`objects` are the release's, `names` its DNS, and `claims` a folder for each claim."""

    def __init__(self, folder, objects, names, claims):
        self.folder, self.objects, self.claims = folder, objects, claims
        self.stack = contextlib.ExitStack()
        write_quiet_ray(folder / "bin")
        write_program(folder / "bin/disagg", "from disagg.cli.main import main\nmain()\n")
        self.resolve(**names)

    def resolve(self, **names):
        lines = [
            f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **names}.items()
        ]
        (self.folder / "hosts").write_text("".join(lines))

    def start(self, name, spec, address, **added):
        return Pod(self, self.folder / name, spec, address, added)

    def secret(self, name, key):
        return base64.b64decode(self.objects["Secret", name]["data"][key]).decode()

    def fill(self, folder, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self.claims[claim["claimName"]]
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        files = {}
        if "configMap" in volume:
            files = self.objects["ConfigMap", volume["configMap"]["name"]]["data"]
        if name := volume.get("secret", {}).get("secretName"):
            keys = [item["key"] for item in volume["secret"].get("items", ())]
            files = {k: self.secret(name, k) for k in keys or self.objects["Secret", name]["data"]}
        for source in volume.get("projected", {}).get("sources", ()):
            for item in source["secret"]["items"]:
                files[item["path"]] = self.secret(source["secret"]["name"], item["key"])
        for name, text in files.items():
            (folder / ".new").write_text(text)
            (folder / ".new").replace(folder / name)
        return folder


class Pod:
    def __init__(self, node, folder, spec, address, added):
        self._node, self._folder, self._spec, self.address = node, folder, spec, address
        self._added, self.running = added, {}
        self.containers = {
            c["name"]: c for c in spec.get("initContainers", []) + spec["containers"]
        }
        self.sync_volumes()
        for container in spec.get("initContainers") or spec["containers"]:
            self.run(container["name"])

    def sync_volumes(self):
        volumes = self._spec.get("volumes", ())
        self._volumes = {v["name"]: self._node.fill(self._folder / v["name"], v) for v in volumes}

    def run(self, name):
        container, node = self.containers[name], self._node
        variables = {
            each["name"]: self._value(each, container) for each in container.get("env", ())
        }
        words = container["command"] + container.get("args", [])
        command = [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], w) for w in words]
        mounts = {
            m["mountPath"]: self._volumes[m["name"]] for m in container.get("volumeMounts", ())
        }
        if "/tmp" in mounts:  # with this in its home, Ray's head asks no cloud for metadata
            (mounts["/tmp"] / "ray_bootstrap_config.yaml").write_text("{}")
        mounts["/run/bin"], path = node.folder / "bin", "/run/bin:/usr/bin:/bin"
        environment = user_environment(PATH=path, **QUIET_RAY, **self._added) | variables
        mounts["/etc/hosts"] = node.folder / "hosts"
        command = apart(self._folder / f"container-{name}", mounts, self._as_its_user(command))
        log = self._folder / f"{name}.log"
        self.running[name] = node.stack.enter_context(running(command, log, env=environment))
        return self.running[name]

    def passes(self, name, kind):
        probe = self.containers[name][f"{kind}Probe"]
        if "exec" in probe:
            return self._execute(name, probe["exec"]["command"]) == 0
        if "tcpSocket" in probe:
            return is_listening(self.address, probe["tcpSocket"]["port"])
        url = "{scheme}://{}:{port}{path}".format(
            self.address, **{"scheme": "HTTP"} | probe["httpGet"]
        )
        tls = ssl._create_unverified_context()  # as the kubelet's is
        with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=10, context=tls):
            return True
        return False

    def terminate(self):
        """SIGTERM to each container's first process; the preStop hooks only sleep."""
        for container in self.running.values():
            for first in alive(container.processes())[:1]:
                first.terminate()

    def kill(self):
        for container in self.running.values():
            cleanup.end(container.processes())

    def exits(self):
        seconds = self._spec["terminationGracePeriodSeconds"]
        return [container.process.wait(seconds) for container in self.running.values()]

    def _as_its_user(self, command):
        """It may still read everything, since the interpreter may lie in root's home."""
        user, read = self._spec["securityContext"]["runAsUser"], "+dac_read_search"
        flags = f"--reuid={user} --regid={user} --inh-caps={read} --ambient-caps={read}"
        return ["setpriv", *flags.split(), "--clear-groups", *command]

    def _execute(self, name, command):
        first = self.running[name].processes()[0]
        enter = ["nsenter", "--target", first.pid, "--pid", "--mount", *command]
        with running(enter, self._folder / "probes.log") as probe:
            return probe.process.wait()

    def _value(self, variable, container):
        match variable.get("valueFrom"):
            case None:
                return variable["value"]
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return self.address
            case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                return str(container["resources"]["requests"]["cpu"])
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self._node.secret(name, key)
        raise NotImplementedError(variable)
