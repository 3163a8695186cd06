"""The sampler's kernels. They are bound with a model's own, so that the self-check covers them."""

from collections.abc import Callable
from typing import Any

from disagg_kernels import sampling


class SamplingKernels:
    def __init__(
        self, bind: Callable[..., Callable[..., Any]], vocab_size: int, drafts: bool = False
    ) -> None:
        self.adjust_logits = bind(sampling.adjust_logits, vocabulary=vocab_size)
        self.pick_tokens = bind(sampling.pick_tokens, vocabulary=vocab_size)
        self.record_tokens = bind(sampling.record_tokens, vocabulary=vocab_size)
        self.accept_drafts = bind(sampling.accept_drafts) if drafts else None
