"""Plain softmax attention in fp64, and MLA caches to hold against it."""

import torch

from tests.support.tensors import paged

SCALE = 0.2
DECODES = [(0, 1), (15, 1), (16, 1), (200, 3)]


def scores_of(q, keys, causal):
    grouped = q.double().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("tkgd,skd->kgts", grouped, keys.double()).flatten(0, 1) * SCALE
    future = torch.ones_like(scores[0], dtype=torch.bool).triu(len(keys) - len(q) + 1)
    return scores.masked_fill(future & causal, -torch.inf)


def attention(q, keys, values, causal=True):
    weights = scores_of(q, keys, causal).softmax(-1).unflatten(0, (keys.shape[1], -1))
    return torch.einsum("kgts,skd->tkgd", weights, values.double()).flatten(1, 2)


def stored(records, rank, packed):
    """Records [n, rank + r] as a cache holds them, and in fp64 what they then stand for.
    Packed scales differ by tile and are no powers of two."""
    if not packed:
        return records, records.double()
    scales = (3 * torch.rand(len(records), -(-rank // 128), device=records.device)).exp() / 60
    spread = scales.repeat_interleave(128, 1)[:, :rank]
    values, shared = (records[:, :rank] / spread).to(torch.float8_e4m3fn), records[:, rank:]
    fields = [
        x.contiguous().view(torch.uint8) for x in (values, scales, shared.bfloat16()) if x.numel()
    ]
    return torch.cat(fields, 1), torch.cat([values.double() * spread, shared.bfloat16()], 1)


def mla_cache(spans, pages, records, rank, packed):
    held, meant = zip(*(stored(x, rank, packed) for x in records), strict=True)
    return paged(spans, pages, held), meant
