"""KDA's token-by-token definition in fp64, and prefill problems to hold against it."""

from itertools import accumulate

import torch
import torch.nn.functional as F

from disagg_kernels.kda import Checkpoints, Decay, kda_prefill
from tests.support.tensors import assert_near


def recurrence(state, q, k, v, raw_gate, raw_beta, decay):
    device = q.device
    state, q, k, v, raw_gate, raw_beta, a_log, bias = (
        x.double().cpu() for x in (state, q, k, v, raw_gate, raw_beta, decay.a_log, decay.bias)
    )
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    z, rate = raw_gate + bias, a_log.exp()[:, None]
    bound = decay.lower_bound
    g = -rate * F.softplus(z) if bound is None else bound * (rate * z).sigmoid()
    out = torch.empty_like(v)
    for t in range(len(q)):
        state = state * g[t, :, None].exp()
        error = v[t] - (state * k[t, :, None]).sum(-1)
        state = state + (raw_beta[t, :, None].sigmoid() * error)[..., None] * k[t, :, None]
        out[t] = (state * q[t, :, None]).sum(-1) * q.shape[-1] ** -0.5
    return out.to(device), state.to(device)


class Problem:
    """Sequence n lives in slot n + 1, and has a state if n is even."""

    def __init__(self, randn, lengths, heads, dim, bound, bias_range=(-10, 0)):
        tokens = sum(lengths)
        qkv = randn(tokens, 3, heads, dim)
        self.inputs = [*qkv.unbind(1), randn(tokens, heads, dim), randn(tokens, heads + 3)[:, 3:]]
        device = qkv.device
        bias = torch.empty(heads, dim, device=device).uniform_(*bias_range)
        self.decay = Decay(torch.randn(heads, device=device) * 0.25, bias, bound)
        self.lengths, self.starts = lengths, [0, *accumulate(lengths)]
        self.states = torch.full((2 * len(lengths) + 1, heads, dim, dim), torch.nan, device=device)
        self.initial = torch.randn(len(lengths), heads, dim, dim, device=device)
        self.initial[1::2] = 0
        self.states[1 : len(lengths) + 1 : 2] = self.initial[::2]

    @classmethod
    def with_repeated_keys(cls, randn, tokens, dim):
        """The input on which series forms of the inverse overflow."""
        problem = cls(randn, [tokens], 1, dim, -5.0, (0, 0))
        q, k, _, raw_gate, raw_beta = problem.inputs
        q[:] = k[:] = randn(dim)
        raw_gate.fill_(-12)
        raw_beta.fill_(8)
        problem.decay.a_log.zero_()
        return problem

    def run(self, kernels, checkpoints=None):
        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=self.states.device)

        q, numbers = self.inputs[0], range(len(self.lengths))
        return kernels.bind(
            kda_prefill, dtype=q.dtype, head_dim=q.shape[2], lower_bound=self.decay.lower_bound
        )(
            *self.inputs,
            self.decay,
            cu_seqlens=ints(self.starts),
            lengths=self.lengths,
            state_cache=self.states,
            state_indices=ints([n + 1 for n in numbers]),
            has_initial_state=ints([n % 2 == 0 for n in numbers]),
            out=torch.full_like(self.inputs[3], torch.nan),
            checkpoints=checkpoints,
        )

    def expected(self, n, length):
        inputs = (x[self.starts[n] :][:length] for x in self.inputs)
        return recurrence(self.initial[n], *inputs, self.decay)

    def checkpoints(self, offsets, rows):
        return Checkpoints.of(offsets, rows, self.lengths, self.states.device)

    def check(self, kernels, checkpoints=None):
        out = self.run(kernels, checkpoints)
        # bf16 and fp16 models get the same fp16 operands, and so the same bound.
        precision = torch.bfloat16 if out.dtype == torch.float16 else out.dtype
        for n, length in enumerate(self.lengths):
            expected, state = self.expected(n, length)
            assert_near(out[self.starts[n] :][:length], expected, precision)
            assert_near(self.states[n + 1], state, precision)
        assert self.states[0].isnan().all()
