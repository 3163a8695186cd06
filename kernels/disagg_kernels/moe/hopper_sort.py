"""Launches the sort of hopper_sort.cuh, which lays out the rows of Hopper's grouped products."""

from typing import NamedTuple

import torch
from torch import Tensor

from disagg_kernels.cuda_program import CudaProgram, addresses, struct

MOST_EXPERTS = 1024
ROW_MULTIPLE = 16  # the rows that a warp stores at once
BAND = 16  # tiles of rows that run together, and so share weights in the L2 cache
_PAIRS_PER_BLOCK, _MOST_BLOCKS = 1024, 64

Arguments = struct(
    pointers="experts places sources bands counters", ints="pairs active count tile_rows"
)
LAYOUT = ("ROW_MULTIPLE", ROW_MULTIPLE), ("BAND", BAND)
SORT = CudaProgram("sort_pairs", ("moe/hopper_sort.cuh",), 1024, 9 << 10, LAYOUT)


class SortedPairs(NamedTuple):
    """(token, choice) pairs as rows sorted by expert, with padding between the experts."""

    places: Tensor  # [T, active] each pair's row
    sources: Tensor  # [rows] each row's token; padding is not written
    bands: Tensor  # [tiles, 4]
    counters: Tensor  # [3]


def sort_pairs(experts: Tensor, count: int, tile_rows: int) -> SortedPairs:
    pairs, used = experts.numel(), min(count, experts.numel())
    result = SortedPairs(
        torch.empty_like(experts),
        experts.new_empty(pairs + used * (ROW_MULTIPLE - 1)),
        experts.new_empty(pairs // tile_rows + used, 4),
        experts.new_empty(3),
    )
    arguments = Arguments(*addresses(experts, *result), pairs, experts.shape[1], count, tile_rows)
    blocks = min(max(-(-pairs // _PAIRS_PER_BLOCK), 1), _MOST_BLOCKS)
    SORT.launch(experts.device, (blocks, 1, 1), arguments)
    return result
