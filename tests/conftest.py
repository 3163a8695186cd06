import functools
import gc
import os
import random
import sys
from types import SimpleNamespace

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU tests, and only those")
    parser.addoption("--crds", help="a folder with the CRDs of KubeRay and Prometheus Operator")
    parser.addoption("--aiter", help="a checkout of AMD's AITER, if it is not installed")
    parser.addoption("--aiter-gpu", default="gfx942", choices=["gfx942", "gfx950"])


def pytest_configure(config):
    gc.set_threshold(50_000)  # imports and Triton's interpreter make small objects by the million
    os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and tests run side by side
    switch_threads_less()
    # Triton reads this as it is imported, so one process either interprets or compiles.
    if not config.getoption("--gpu"):
        os.environ["TRITON_INTERPRET"] = "1"
        from tests.support.interpreter import mend_interpreter

        mend_interpreter()


def switch_threads_less():
    """Where every core has a test process, each keeps to its own, and no thread that wakes takes
    it from another. Ranks are threads here, and passing the GIL was a third of their CPU time."""
    cores = sorted(os.sched_getaffinity(0))
    if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)) == len(cores):
        number = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
        os.sched_setaffinity(0, [cores[number % len(cores)]])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_report_header():
    loaded = (sys.modules[name] for name in ("torch", "triton") if name in sys.modules)
    return [f"{module.__name__} {module.__version__}" for module in loaded]


def pytest_collection_modifyitems(config, items):
    wanted, others = [], []
    for item in items:
        on_gpu = item.get_closest_marker("gpu") is not None
        (wanted if on_gpu == config.getoption("--gpu") else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = wanted


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Or each full collection would walk all of torch and transformers, for a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def same_draws_every_run(monkeypatch):
    """Whichever tests ran before, and also for requests that give no seed."""
    random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    if validation := sys.modules.get("disagg.gateway.validation"):
        seeds = SimpleNamespace(randbits=random.Random(0).getrandbits)
        monkeypatch.setattr(validation, "secrets", seeds)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    torch.manual_seed(0)
    return torch.device(request.param)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family, seed, **config) gives the folder of a tiny model. Do not change it."""
    from tests.oracle import tiny_models

    made = {}

    def make(family, seed=0, **overrides):
        key = repr((family, seed, overrides))
        if key not in made:
            made[key] = tiny_models.make(family, tmp_path_factory.mktemp(family), seed, **overrides)
        return made[key]

    return make


@pytest.fixture(scope="session")
def drafting(tmp_path_factory):
    """drafting(family) gives the folder of a tiny model with a draft layer. Do not change it."""
    from tests.oracle import draft_layer

    return functools.cache(lambda family: draft_layer.make(family, tmp_path_factory.mktemp(family)))
