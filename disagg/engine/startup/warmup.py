"""Warm-up: runs the largest steps once, so that kernels compile and peak memory is known."""

from disagg.engine.plan import Draw, Scoring, Work, draft_room
from disagg.engine.request import PromptLogprobArrays, SamplingParams
from disagg.engine.runner.model_runner import ModelRunner
from disagg.kv_cache.parts import CacheLayout
from disagg.kv_cache.pools import CachePools
from disagg.models.model import Model

# A whole piece of history, and every length of chunk for which cuDNN makes a plan.
_HISTORY_TOKENS, _SHAPE_STEP = 8192, 2048
_COSTLIEST = SamplingParams(temperature=1.0, top_p=0.9, min_p=0.01, repetition_penalty=1.1)


def warm_up(
    model: Model, layout: CacheLayout, chunk_size: int, max_seqs: int, drafts: int = 0
) -> None:
    """Runs the steps on a scratch cache of one page and one slot; only the shapes matter."""
    cache = CachePools(
        layout, pages=1, slots=1, device=model.device, snapshots=1, queries=1 + drafts
    )
    for tensor in cache.tensors:
        tensor.zero_()
    runner = ModelRunner(model, cache, drafts)

    def work(cached: int, count: int, decoding: bool) -> Work:
        tokens = [n % model.vocab_size for n in range(count)]
        pages = [0] * layout.pages_for(cached + count + draft_room(drafts))
        draw = Draw(_COSTLIEST, number=0, logprobs=1, history=[0], mask=b"\1")
        return Work(
            tokens, cached, pages, slot=0, decoding=decoding, draw=draw, first_decoding=decoding
        )

    def prefill(cached: int, count: int) -> None:
        runner.run([chunk := work(cached, count, decoding=False)])
        if layout.whole.slot_bytes and (offset := layout.whole.saved_from) and offset < count:
            runner.run([chunk._replace(save=0, save_offset=offset)])

    decode = work(_HISTORY_TOKENS, 1, decoding=True)
    longest = work(_HISTORY_TOKENS, chunk_size, decoding=False)
    scoring = Scoring(longest.tokens, PromptLogprobArrays.blank(chunk_size, alternatives=1))
    # Requests cannot share a slot's device buffer, so there the others are padding.
    other = decode._replace(cached=-1, slot=-1) if layout.whole.on_host else decode
    runner.run([decode] + [other] * (max_seqs - 2) + [longest._replace(scoring=scoring)])
    for count in range(_SHAPE_STEP, chunk_size + 1, _SHAPE_STEP):
        prefill(_HISTORY_TOKENS, count)
    for power in range(min(chunk_size, _SHAPE_STEP).bit_length()):  # kernels differ by size
        prefill(0, 1 << power)
    # cuBLAS loads each of its many kernels only as some size first needs it.
    for count in range(100, min(chunk_size, 2 * _SHAPE_STEP), 128):
        runner.run([work(0, count, decoding=False)])
    runner.run([decode._replace(save=0)])
