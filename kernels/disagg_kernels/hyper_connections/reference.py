"""Hyper-connections in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.hyper_connections import Connection, Mixing, Written


def hyper_read(
    streams: Tensor,
    connection: Connection,
    norm_weight: Tensor,
    norm_eps: float,
    written: Written | None,
) -> tuple[Tensor, Mixing]:
    if written:
        streams.copy_(hyper_write(streams, *written))
    count, eps = streams.shape[1], connection.eps
    flat, sizes = streams.flatten(1).float(), [count, count, count * count]
    logits = F.linear(F.rms_norm(flat, flat.shape[1:], eps=norm_eps), connection.projection.float())
    read, write, carry = (
        part * scale + base
        for part, scale, base in zip(
            logits.split(sizes, 1), connection.scale, connection.base.split(sizes), strict=True
        )
    )
    carry = carry.unflatten(1, (count, count)).softmax(2) + eps
    carry /= carry.sum(1, keepdim=True) + eps
    for _ in range(connection.sinkhorn_rounds - 1):
        carry /= carry.sum(2, keepdim=True) + eps
        carry /= carry.sum(1, keepdim=True) + eps
    x = ((read.sigmoid() + eps)[..., None] * streams).sum(1)
    x = F.rms_norm(x, norm_weight.shape, norm_weight.float(), norm_eps)
    return x.to(streams.dtype), Mixing(2 * write.sigmoid(), carry)


def hyper_write(streams: Tensor, output: Tensor, mixing: Mixing) -> Tensor:
    mixed = mixing.write[..., None] * output[:, None] + mixing.carry.mT @ streams.float()
    return mixed.to(streams.dtype)
