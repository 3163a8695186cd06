"""`disagg serve` as a user runs it, in a process of its own."""

import contextlib
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request

import psutil

from disagg.client import Client

DISAGG = [sys.executable, "-m", "disagg"]


def user_environment(**extra):
    ours = ("TRITON_INTERPRET", "OMP_NUM_THREADS")
    return {name: value for name, value in os.environ.items() if name not in ours} | extra


def disagg(*arguments, **environment):
    command = [*DISAGG, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=user_environment(**environment)
    )


def wait_for(condition, seconds=120):
    """Asks less often as the wait grows: most conditions cost several processes some work."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds
        time.sleep(min(0.05 + waited / 20, 0.25))
    return result


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if running(process)]


class Service:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def output(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def wait_until_ready(self):
        pattern = r"ready: gRPC on (\S+), HTTP on https?://(\S+)"
        wait_for(lambda: re.search(pattern, self.output()) or self.process.poll() is not None, 240)
        assert self.process.poll() is None, self.output()
        self.grpc_address, self.http_address = re.search(pattern, self.output()).groups()
        self.client = Client(self.grpc_address)

    def get(self, route, ca=None):
        url = f"{'https' if ca else 'http'}://{self.http_address}/{route}"
        try:
            tls = ssl.create_default_context(cafile=ca) if ca else None
            with urllib.request.urlopen(url, context=tls) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, ""

    def status(self):
        return json.loads(self.get("status")[1])

    def workers(self):
        return {worker["id"]: worker for worker in self.status()["workers"]}

    def metric(self, name):
        """Summed over its labels."""
        return sum(map(float, re.findall(rf"^{name}\b\S* (\S+)$", self.get("metrics")[1], re.M)))

    def wait_until_idle(self):
        """Every worker is ready, and holds nothing."""

        def idle():
            status = self.status()
            held = [(w["state"], w["pages_in_use"], w["slots_in_use"]) for w in status["workers"]]
            return status["settled"] and set(held) == {("ready", 0, 0)}

        wait_for(idle)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextlib.contextmanager
def serving(model, *flags, command=DISAGG, ready=True, cwd=None, **environment):
    """Unless the test ends it first, SIGTERM must give exit status 0 and leave no process."""
    arguments = [*command, "serve", model, "--grpc-port", 0, "--http-port", 0, *flags]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, arguments)),
            stdout=log,
            stderr=log,
            cwd=cwd,
            env=user_environment(**environment),
            start_new_session=True,
        )
        service = Service(process, log)
        try:
            if ready:
                service.wait_until_ready()
            yield service
            if process.poll() is None:
                started = service.descendants()
                process.send_signal(signal.SIGTERM)
                assert process.wait(60) == 0, service.output()
                assert not alive(started)
        finally:
            if process.poll() is None:
                process.kill()
                process.wait()
            print(service.output())
