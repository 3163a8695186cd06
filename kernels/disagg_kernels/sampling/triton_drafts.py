"""The acceptance of draft tokens in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.triton_common import next_power_of_2
from disagg_kernels.triton_pdl import pdl_wait, with_pdl


@with_pdl
@triton.jit(do_not_specialize=["width"])
def _accept(given_ptr, drawn_ptr, options_ptr, kept_ptr, width, BLOCK: tl.constexpr):
    pdl_wait()
    places = 1 + tl.arange(0, BLOCK)
    rows, real = tl.program_id(0) * width + places, places < width
    right = tl.load(given_ptr + rows, real) == tl.load(drawn_ptr + 2 * (rows - 1), real)
    logprobs = tl.load(drawn_ptr + 2 * rows + 1, real).to(tl.float32, bitcast=True)
    usable = (tl.abs(logprobs) < float("inf")) & (tl.load(options_ptr + 8 * rows + 7, real) == 0)
    tl.store(kept_ptr + tl.program_id(0), tl.min(tl.where(real & right & usable, width, places)))


def accept_drafts(given: Tensor, drawn: Tensor, options: Tensor, kept: Tensor) -> None:
    requests, width = given.shape
    block = max(32, next_power_of_2(width))  # one variant for any usual number of drafts
    _accept[(requests,)](given, drawn, options, kept, width, block, num_warps=1)
