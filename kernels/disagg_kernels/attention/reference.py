import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.paging import read_range

QUERY_TILE = 512  # bounds the mask


def gqa_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    sequences: Sequences,
    scale: float,
    out: Tensor,
) -> None:
    for n, tokens in sequences.spans():
        pages, cached = sequences.page_table[n], sequences.cached[n]
        keys = torch.cat([read_range(key_cache, pages, 0, cached), k[tokens]])
        values = torch.cat([read_range(value_cache, pages, 0, cached), v[tokens]])
        out[tokens] = causal_attention(q[tokens], keys, values, scale)


def gqa_decode(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    sequences: Sequences,
    scale: float,
    out: Tensor,
) -> None:
    heads = key_cache.shape[2]
    out.zero_()
    for tokens, rows, visible in sequences.pasts:
        keys, values = (
            cache.flatten(0, 1).index_select(0, rows).view(len(tokens), -1, *cache.shape[2:])
            for cache in (key_cache, value_cache)
        )
        # The heads of a group serve as the queries of its one key head.
        grouped = q.index_select(0, tokens).unflatten(1, (heads, -1))
        attended = F.scaled_dot_product_attention(
            grouped, keys.transpose(1, 2), values.transpose(1, 2), visible, scale=scale
        )
        out.index_copy_(0, tokens, attended.flatten(1, 2))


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
