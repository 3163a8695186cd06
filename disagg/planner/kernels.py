"""The kernels of one rank's step, at the rates that they were measured at on an H100."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from disagg.models.layers.gqa import head_width
from disagg.models.layers.mlp import SLAB_TOKENS
from disagg.planner.hardware import H100, Gpu
from disagg.planner.shapes import Layer, Matrix
from disagg.planner.steps import Step

# From the tables of docs/kernels.md.
BANDWIDTH = 3.0e12
PRODUCT_FLOPS = dict(plain=740e12, channel=1250e12, block=1150e12, mxfp4=700e12)
EXPERT_FLOPS = dict(plain=700e12, channel=1300e12, block=1200e12, mxfp4=720e12)
ATTENTION_FLOPS = 660e12
# Seconds for one query and one row of the KV cache, without and with an 8-bit cache.
SPARSE_ROW_SECONDS = 0.23e-9, 0.25e-9  # up to 64 heads
INDEX_KEY_SECONDS = 15e-12, 10e-12  # 32 heads
KDA_TOKEN_SECONDS, KDA_HEAD_SECONDS = 15e-9, 0.6e-9
# Fitted to the whole steps of docs/planning.md.
LAUNCH_SECONDS = 1.4e-6  # what a kernel takes besides its bytes and operations
HOST_SECONDS = 50e-6  # to launch one from Python, outside a CUDA graph
PROMPT_SECONDS = 1.5e-3  # of an idle worker's host, before its GPU is kept busy
EXPERT_TILE = 128  # rows; an expert's last tile is half empty
PAIR_VECTORS = 4  # that each (token, expert) pair moves through memory


class Kernel(NamedTuple):
    """A few launches, bound by memory or by arithmetic."""

    name: str
    launches: int
    nbytes: float = 0
    arithmetic: float = 0  # seconds on an H100

    @property
    def piecewise(self) -> bool:
        """Whether a piecewise graph holds it."""
        return self.name in ("residual", "products", "experts")

    def seconds(self, gpu: Gpu) -> float:
        moving = self.nbytes / BANDWIDTH * H100.bandwidth / gpu.bandwidth
        computing = self.arithmetic * H100.flops / gpu.flops
        return self.launches * LAUNCH_SECONDS + max(moving, computing)


def attention_kernels(step: Step, layer: Layer) -> Iterator[Kernel]:
    yield _residual(step)
    yield from _products(step, layer.projections, step.tokens)
    yield from {"kda": _kda, "sparse_mla": _sparse}.get(layer.attention, _dense)(step, layer)


def mlp_kernels(step: Step, layer: Layer) -> Iterator[Kernel]:
    yield _residual(step)
    yield from _products(step, layer.mlp, step.tokens)
    yield Kernel("other", 1, 3 * step.tokens * layer.mlp[-1].shape[1] * step.itemsize)
    if layer.experts:
        yield from _experts(step, layer.experts)


def head_kernels(step: Step) -> Iterator[Kernel]:
    """The head and the sampler, with the embedding and the step's inputs."""
    rows, hidden = step.config.count("vocab_size"), step.config.count("hidden_size")
    shard = rows // step.layout.tensor
    yield Kernel("other", 15, step.sampled * rows * 4)
    if step.sampled:
        head = Matrix((shard, hidden), shard * step.row_bytes, "plain")
        yield from _products(step, [head], step.sampled)


def _residual(step: Step) -> Kernel:
    vectors, launches = 4, 1
    if streams := step.config.get("hc_mult"):
        vectors, launches = 3 * streams + 2, 2
    elif banked := step.config.get("attn_res_block_size"):
        vectors += step.config.count("num_hidden_layers") // banked // 2
    return Kernel("residual", launches, vectors * step.own_tokens * step.row_bytes)


def _products(step: Step, matrices: Iterable[Matrix], tokens: int) -> Iterator[Kernel]:
    for matrix in matrices:
        vectors = tokens * (matrix.size // matrix.shape[-1] + matrix.shape[-1]) * step.itemsize
        arithmetic = 2 * tokens * matrix.size / PRODUCT_FLOPS[matrix.format]
        yield Kernel("products", 1, matrix.nbytes + vectors, arithmetic)
        if matrix.format != "plain":  # rounding the input, or for few tokens adding up the pieces
            yield Kernel("products", 1, tokens * matrix.shape[-1] * (step.itemsize + 1))


def _experts(step: Step, stacks: tuple[Matrix, ...]) -> Iterator[Kernel]:
    """Tokens are taken to choose their experts evenly and at random."""
    count, active = map(step.config.count, ("n_routed_experts", "num_experts_per_tok"))
    (held, _, hidden), (tensor, data, _, _) = stacks[0].shape, step.layout
    tokens, rows = step.tokens * step.busy_groups, step.tokens * data
    slabs = -(-tokens // SLAB_TOKENS) if data > 1 else 1
    chance = 1 - (1 - active / count) ** (tokens / slabs)
    used = held * chance
    if held < count:  # every rank waits for the one that has the most experts to read
        used = min(held, used + math.sqrt(2 * used * (1 - chance) * math.log(tensor * data)))
    pairs = tokens * active * held / count
    for stack in stacks:
        computed = pairs + (slabs * used * EXPERT_TILE / 2 if pairs > 16 * held else 0)
        arithmetic = 2 * computed * stack.size / held / EXPERT_FLOPS[stack.format]
        yield Kernel("experts", slabs, slabs * stack.nbytes * used / held, arithmetic)
    launches = 1 + 3 * slabs + 4 * (held < count) + 4 * (data > 1)
    yield Kernel("experts", launches, (PAIR_VECTORS * pairs + 2 * rows) * hidden * step.itemsize)


def _kda(step: Step, layer: Layer) -> Iterator[Kernel]:
    if step.decoding:
        yield Kernel("kda", 1, 2 * step.tokens * layer.state_bytes)
        return
    width = layer.projections[-1].shape[1]
    yield Kernel("kda", 2, 0, step.tokens * (KDA_TOKEN_SECONDS + KDA_HEAD_SECONDS * width / 128))
    yield Kernel("other", 2, 9 * step.tokens * width * step.itemsize)  # convolution and norm


def _dense(step: Step, layer: Layer) -> Iterator[Kernel]:
    count = step.config.count
    yield Kernel("other", 1 if layer.attention == "gqa" else 3, 2 * step.tokens * layer.kv_bytes)
    if step.decoding:
        yield Kernel("attention", 3, step.tokens * step.context * layer.kv_bytes)
        return
    if layer.attention == "gqa":
        width = 2 * head_width(step.config)
    else:
        width = count("qk_nope_head_dim") + count("qk_rope_head_dim", least=0) + count("v_head_dim")
    heads, seen = count("num_attention_heads") // step.layout.tensor, step.context + step.tokens / 2
    launches = 3 * (1 + -(-step.context // 8192))  # for each piece of history
    yield Kernel("attention", launches, 0, 2 * step.tokens * seen * heads * width / ATTENTION_FLOPS)


def _sparse(step: Step, layer: Layer) -> Iterator[Kernel]:
    count, tokens, eight = step.config.count, step.own_tokens, layer.in_8_bits
    heads = count("num_attention_heads") // (1 if step.splits else step.layout.tensor)
    # The last rank's tokens see the most keys.
    first, top_k = step.context + step.tokens - tokens, count("index_topk")
    seen = step.context if step.decoding else first + tokens / 2
    short = 0 if step.decoding else min(max(top_k - first, 0), tokens)  # these see under top-k
    # With few heads, neighbours in a chunk fill a tile together and gather the union of their rows.
    together = max(64 // max(heads, 8), 1) if tokens >= 512 and not step.decoding else 1
    among = seen + short / 2
    union = among * (1 - (1 - top_k / max(among, top_k)) ** together)
    rows = (short * (first + short / 2) + (tokens - short) * union) / together
    # The absorbed queries and their outputs are written and read, and more so if they travel.
    vectors = tokens * heads * count("kv_lora_rank") * step.itemsize * (10 if step.splits else 2)
    yield Kernel("other", 4 + 4 * step.splits, vectors)
    yield Kernel("attention", 4, 0, rows * -(-heads // 64) * SPARSE_ROW_SECONDS[eight])
    if not layer.indexer:
        return
    yield from _products(step, layer.indexer, tokens)
    if step.decoding:
        yield Kernel("indexer", 10, 1.3 * tokens * seen * layer.index_bytes)
    else:
        keys = (tokens - short) * seen / count("index_kpool", 1) * count("index_n_heads") / 32
        yield Kernel("indexer", 10, 0, keys * INDEX_KEY_SECONDS[eight])
