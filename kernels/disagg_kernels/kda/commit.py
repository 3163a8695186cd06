"""Commits a slot's accepted tokens to its KDA state, in plain PyTorch that reads no device."""

import torch
from torch import Tensor

from disagg_kernels.kda import Uncommitted


def commit(tokens: Uncommitted, states: Tensor, history: Tensor, slot: int, computed: int) -> None:
    """The last accepted token is the last of the sequence's `computed` ones."""
    accepted, state, ring = tokens.accepted[slot], states[slot], history[slot]
    taken = torch.arange(tokens.updates.shape[1], device=state.device) < accepted
    for is_taken, update in zip(taken, tokens.updates[slot], strict=True):
        decay, key, value = update.unbind(1)
        advanced = (state * decay[:, None]).addcmul_(value[..., None], key[:, None])
        torch.where(is_taken, advanced, state, out=state)
    # Each row of the ring holds the input this many tokens before the last.
    back = (computed - 1 - torch.arange(len(ring), device=ring.device)) % len(ring)
    inputs = tokens.inputs[slot][(accepted - 1 - back).clamp_min(0)]
    torch.where((back < accepted)[:, None], inputs, ring, out=ring)
