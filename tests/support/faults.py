"""A real service whose workers can be held at a stage, and traffic whose every token is checked."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.oracle.tiny_models import prompt
from tests.support.service import disagg, serving, wait_for

DEADLY, HOLDS_THE_GIL = [254], [255]  # as in planted/sitecustomize.py
SAMPLINGS = [
    dict(temperature=0),
    dict(seed=1, temperature=0.8, top_p=0.9),
    dict(seed=2, repetition_penalty=1.3, frequency_penalty=0.5),
]
# Longer than a chunk, so that a prefill can be stopped halfway.
CASES = [dict(prompt=prompt(50 + n), max_tokens=40, **s) for n, s in enumerate(SAMPLINGS * 2)]


class Rig:
    def __init__(self, service, folder):
        self.service, self._folder = service, folder
        self._expected = [self._generate(case).token_ids for case in CASES]

    @contextlib.contextmanager
    def holding(self, stage):
        """Gives a function that waits until some worker is held there."""
        reached = self._folder / "reached"
        reached.unlink(missing_ok=True)
        (self._folder / stage).touch()
        try:
            yield lambda: wait_for(reached.exists)
        finally:
            (self._folder / stage).unlink()

    def start_cases(self):
        """Gives a function that waits for them, checks them and returns their usage."""
        pool = ThreadPoolExecutor(len(CASES))
        futures = [pool.submit(self.check, number) for number in range(len(CASES))]
        pool.shutdown(wait=False)
        return lambda: [future.result() for future in futures]

    @contextlib.contextmanager
    def traffic(self, clients=3):
        """Requests follow one another for as long as the block lasts. Gives a list of usages."""
        done, usages = threading.Event(), []

        def client(first):
            for number in itertools.count(first):
                usages.append(self.check(number % len(CASES)))
                if done.is_set():
                    return

        with ThreadPoolExecutor(clients) as pool:
            (self._folder / "slow").touch()  # or the traffic takes the cores from the restarts
            futures = [pool.submit(client, number) for number in range(clients)]
            try:
                yield usages
            finally:
                done.set()
                (self._folder / "slow").unlink()
            for future in futures:
                future.result()

    def check(self, number=0):
        completion = self._generate(CASES[number])
        assert completion.token_ids == self._expected[number]
        return completion.usage

    def command(self, *arguments):
        return disagg(*arguments, "--address", self.service.http_address)

    def wait_until_open(self, role, requests=None):
        def open_now():
            workers = self.service.workers().values()
            return sum(worker["requests_open"] or 0 for worker in workers if worker["role"] == role)

        wait_for(lambda: open_now() == (requests or len(CASES)))

    def pids(self):
        return {name: worker["pid"] for name, worker in self.service.workers().items()}

    def ranks(self, name):
        worker = self.service.workers()[name]
        return [psutil.Process(pid) for pid in (worker["pid"], *worker["follower_pids"])]

    def _generate(self, case):
        return self.service.client.generate(**case, timeout=240)


@contextlib.contextmanager
def rigged(model, folder, *flags, **extra):
    path = [str(Path(__file__).with_name("planted")), os.environ.get("PYTHONPATH")]
    environment = dict(PYTHONPATH=os.pathsep.join(filter(None, path)), PLANTED_FAULTS=str(folder))
    environment |= dict(CUDA_VISIBLE_DEVICES="") | extra
    # A loaded machine may take long over a restart.
    common = "--chunk-size", 32, "--worker-wait-seconds", 200
    with serving(model, *common, *flags, **environment) as service:
        yield Rig(service, folder)
