"""A one-shot all-reduce over torch's symmetric memory, for the small messages of decode steps."""

import os

import torch
import torch.distributed as dist
from torch import Tensor

MOST_BYTES = 256 << 10  # each rank reads every peer's whole message, so NCCL wins on larger ones


class SymmetricSum:
    """For the ranks of one node. The constructor is a collective, and raises RuntimeError if the
    GPUs cannot map each other's memory."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        # Each rank's own GPU is its device 0, which torch would take for a shared one.
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"
        import torch.distributed._symmetric_memory as symmetric

        self._name = group.group_name
        self._buffer = symmetric.empty(MOST_BYTES, dtype=torch.uint8, device=torch.device("cuda"))
        symmetric.rendezvous(self._buffer, group)

    def __call__(self, x: Tensor) -> Tensor | None:
        fits = 0 < x.nbytes <= MOST_BYTES and x.nbytes % 16 == 0 and x.is_contiguous()
        if not fits or x.dtype not in (torch.bfloat16, torch.float32):
            return None
        shared = self._buffer[: x.nbytes].view(x.dtype).view(x.shape)
        return torch.ops.symm_mem.one_shot_all_reduce_copy(shared, x, "sum", self._name)
