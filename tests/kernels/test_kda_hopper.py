"""The Hopper kernel: on an H100, and without one, on emulated instructions."""

import pytest
import torch

from disagg_kernels.backends import BackendError
from disagg_kernels.kda import hopper, kda_prefill
from tests.support.hopper import hopper_kernels
from tests.support.kda import Problem
from tests.support.tensors import assert_near

pytestmark = pytest.mark.slow
BOUNDS = pytest.mark.parametrize("bound", [-5.0, None], ids=["bounded", "softplus"])


@pytest.fixture
def dtype():
    return torch.bfloat16


@pytest.fixture
def kernels(device, monkeypatch):
    return hopper_kernels(device, monkeypatch, "kda_prefill")


@BOUNDS
@pytest.mark.parametrize(
    "bias_range", [(-10, 0), (-3, 40), (30, 40)], ids=["slow", "abrupt", "fast"]
)
def test_ragged_prefill(kernels, randn, bound, bias_range):
    Problem(randn, [1, 32, 33, 200, 7], 2, 128, bound, bias_range).check(kernels)


def test_more_sequences_than_are_sorted(kernels, randn):
    Problem(randn, [6 + n % 5 for n in range(34)], 1, 128, -5.0).check(kernels)


@pytest.mark.parametrize(("bound", "division"), [(-5.0, (4, 1)), (None, (4, 2)), (-5.0, (1, 2))])
def test_a_divided_walk_keeps_all_history_and_checkpoints_fall_anywhere(
    kernels, randn, bound, division, monkeypatch
):
    monkeypatch.setattr(hopper, "_division", lambda *shape: division)
    problem = Problem(randn, [400, 40, 250, 64], 1, 128, bound, (-14, -6))
    offsets, rows = [200, 0, 32, 64], [7, -1, 5, 8]
    problem.check(kernels, problem.checkpoints(offsets, rows))
    for n in (0, 2, 3):
        assert_near(problem.states[rows[n]], problem.expected(n, offsets[n])[1], torch.bfloat16)
    assert problem.states[6].isnan().all()


def test_repeated_keys_stay_finite_and_accurate(kernels, randn, device):
    Problem.with_repeated_keys(randn, 16384 if device.type == "cuda" else 512, 128).check(kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
@pytest.mark.parametrize("lengths", [[1300, 547, 2048, 963], [4100]], ids=["blocks", "clusters"])
def test_a_full_gpu_gives_the_same_bits_every_time(kernels, randn, lengths):
    problem = Problem(randn, lengths, 64, 128, -5.0)
    states, results = problem.states.clone(), []
    for _ in range(8):
        problem.states.copy_(states)
        results.append(problem.run(kernels))
    assert all(torch.equal(result, results[0]) for result in results)


def test_what_it_cannot_serve_is_named(kernels):
    with pytest.raises(BackendError, match=r"hopper cannot serve kda_prefill .* heads of 128"):
        kernels.bind(kda_prefill, dtype=torch.bfloat16, head_dim=64, lower_bound=None)
