"""What a forward pass leaves on the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from disagg.engine.sampling.prompt_logprobs import Scores
from disagg.engine.sampling.sampler import Samples
from disagg.engine.speculative.verifier import TargetOutput


class Speculation(NamedTuple):
    """What speculative decoding has left to do once a step is sampled."""

    target: TargetOutput
    propose: Callable[[], None]  # launches the proposer


class ForwardOutput(NamedTuple):
    """Either a graph has sampled already, or `complete` is still to be called, with the samples."""

    logits: Tensor | None  # of the rows that are sampled after; only the driver's have columns
    scores: Sequence[Scores] = ()
    speculation: Speculation | None = None
    samples: Samples | None = None  # only the driver rank has any
    complete: Callable[[Samples | None], None] | None = None
