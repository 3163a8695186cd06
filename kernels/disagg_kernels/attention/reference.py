"""GQA attention in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.attention.keys import GqaCache, Keys
from disagg_kernels.batch import Sequences

QUERY_TILE = 512  # bounds the mask


def gqa_prefill(
    q: Tensor, k: Tensor, v: Tensor, cache: GqaCache, sequences: Sequences, scale: float
) -> Tensor:
    out, read_history = q.new_empty(q.shape), cache.reader(q.dtype)
    for n, tokens in sequences.spans():
        past = read_history(sequences.page_table[n], 0, sequences.cached[n])
        keys, values = torch.cat([past.keys, k[tokens]]), torch.cat([past.values, v[tokens]])
        out[tokens] = causal_attention(q[tokens], keys, values, scale)
    return out


def gqa_decode(q: Tensor, cache: GqaCache, sequences: Sequences, scale: float) -> Tensor:
    def read_rows(rows: Tensor) -> Keys:
        return cache.read(lambda pool: pool.flatten(0, 1).index_select(0, rows), q.dtype)

    return attend_pasts(q, read_rows, sequences, scale, q.new_empty(q.shape))


def attend_pasts(
    q: Tensor, read_rows: Callable[[Tensor], Keys], sequences: Sequences, scale: float, out: Tensor
) -> Tensor:
    out.zero_()
    for tokens, rows, visible in sequences.pasts:
        keys, values = (x.unflatten(0, (len(tokens), -1)) for x in read_rows(rows)[:2])
        # The heads of a group serve as the queries of its one key head.
        grouped = q.index_select(0, tokens).unflatten(1, (keys.shape[2], -1))
        attended = F.scaled_dot_product_attention(
            grouped, keys.transpose(1, 2), values.transpose(1, 2), visible, scale=scale
        )
        out.index_copy_(0, tokens, attended.flatten(1, 2))
    return out


def causal_attention(q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """q [T, H, d] are the last T positions of keys and values [S, kv heads, .]."""
    keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    tiles, end = [], keys.shape[2] - len(q)
    for tile in q.split(QUERY_TILE):
        end += len(tile)
        visible = torch.ones(len(tile), end, dtype=torch.bool, device=q.device).tril(
            end - len(tile)
        )
        attended = F.scaled_dot_product_attention(
            tile.transpose(0, 1)[None],
            keys[:, :, :end],
            values[:, :, :end],
            visible,
            scale=scale,
            enable_gqa=True,
        )
        tiles.append(attended[0].transpose(0, 1))
    return torch.cat(tiles)
