"""Models on several ranks: real processes, joined by gloo on loopback."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from disagg.distributed.tensor_parallel import ONE_RANK, Ranks
from disagg.kv_cache.pools import CachePools
from disagg.models.loader import load_model
from disagg_kernels.backends import Kernels
from disagg_kernels.batch import Batch, Span

CPU, PAGE = torch.device("cpu"), 16


class Scored(NamedTuple):
    logprobs: object  # [tokens, vocabulary], as a NumPy array
    cache: dict  # CachePart -> [layers, pages or slots, *unit], as an fp32 NumPy array
    digests: tuple[str, str]


@torch.inference_mode()
def score(
    folder, tokens, ranks=ONE_RANK, dtype=torch.float32, backend="auto", device=CPU, **settings
):
    """The distribution after each token: two chunks of prefill, then three steps of decode."""
    loaded = load_model(folder, device, dtype, Kernels(device, backend), ranks=ranks, **settings)
    model, layout = loaded.model, loaded.model.cache_layout(PAGE)
    pages = list(reversed(range(layout.pages_for(len(tokens)))))
    cache, rows, cached = CachePools(layout, len(pages), 1, device), [], 0
    for tensor in cache.tensors:
        tensor.zero_()
    for end in (len(tokens) // 2, *range(len(tokens) - 3, len(tokens) + 1)):
        batch = Batch.build([Span(cached, end - cached, pages, 0, end - cached == 1)], PAGE, device)
        ids = torch.tensor(tokens[cached:end], device=device)
        logits = model.logits(model.forward(ids, model.begin(batch, cache)))
        rows.append(
            ranks.broadcast(
                logits.new_empty(len(ids), model.vocab_size) if ranks.rank else logits, 0
            )
        )
        cached = end
    pools = zip(layout.parts, cache.tensors, strict=True)
    return Scored(
        torch.cat(rows).log_softmax(-1).cpu().numpy(),
        {p.part: tensor.float().cpu().numpy() for p, tensor in pools},
        (loaded.weights_digest, loaded.config_digest),
    )


class Group:
    """One process a rank. They outlive a call, since starting them is most of the cost."""

    def __init__(self, size, folder):
        context = multiprocessing.get_context("spawn")
        self._processes = [ProcessPoolExecutor(1, context) for _ in range(size)]
        joins = [
            process.submit(_join, f"file://{folder}/store", rank, size)
            for rank, process in enumerate(self._processes)
        ]
        for join in joins:
            join.result()

    def score(self, folder, tokens, **settings):
        calls = [p.submit(_score_in_group, folder, tokens, settings) for p in self._processes]
        return [call.result() for call in calls]

    def close(self):
        for process in self._processes:
            process.submit(dist.destroy_process_group)
        for process in self._processes:
            process.shutdown()


def _join(store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store, timedelta(seconds=60), size, rank)


def _score_in_group(folder, tokens, settings):
    return score(
        folder, tokens, Ranks(dist.get_rank(), dist.get_world_size(), dist.group.WORLD), **settings
    )
