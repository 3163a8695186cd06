"""Latency, throughput and goodput of a benchmark run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from disagg.bench.load import Timing
from disagg.common.metrics import STAGES


class Targets(NamedTuple):
    """Goodput's limits on time to first token (TTFT) and mean inter-token latency (ITL)."""

    first_token_ms: float
    inter_token_ms: float


def summarise(timings: Sequence[Timing], seconds: float, targets: Targets) -> dict[str, Any]:
    done = [timing for timing in timings if not timing.error]
    good = [timing for timing in done if _is_good(timing, targets)]
    later = [first_token_ms(timing) for timing in done if timing.turn]
    prompt_tokens = sum(timing.prompt_tokens for timing in done)
    # A server may leave out a count of 0.
    told = [timing.cached_tokens for timing in done if timing.cached_tokens is not None]
    return {
        "seconds": seconds,
        "completed": len(done),
        "errors": dict(Counter(timing.error for timing in timings if timing.error)),
        "requests_per_s": len(done) / seconds,
        "good_requests_per_s": len(good) / seconds,
        "input_tokens_per_s": prompt_tokens / seconds,
        "output_tokens_per_s": sum(len(timing.arrivals) for timing in done) / seconds,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(told) if told else None,
        "computed_tokens": prompt_tokens - sum(told) if told else None,
        "latency_ms": {
            "first_token": _statistics([first_token_ms(timing) for timing in done]),
            "first_token_of_later_turns": _statistics(later),
            "inter_token": _statistics([gap for timing in done for gap in inter_token_ms(timing)]),
            "request": _statistics([1e3 * (timing.arrivals[-1] - timing.sent) for timing in done]),
        },
        "stage_ms": {
            stage: _statistics([1e3 * t.stages.get(stage, 0) for t in done if t.stages])
            for stage in STAGES
        },
    }


def first_token_ms(timing: Timing) -> float:
    return 1e3 * (timing.arrivals[0] - timing.sent)


def inter_token_ms(timing: Timing) -> list[float]:
    """Inter-token latencies at the client; tokens that came in one message have gaps of 0."""
    return (1e3 * np.diff(timing.arrivals)).tolist()


def _is_good(timing: Timing, targets: Targets) -> bool:
    gaps = inter_token_ms(timing)
    mean_gap = sum(gaps) / max(len(gaps), 1)
    return first_token_ms(timing) <= targets.first_token_ms and mean_gap <= targets.inter_token_ms


def _statistics(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    percentiles = {f"p{n}": float(np.percentile(values, n)) for n in (50, 90, 99)}
    return {"mean": float(np.mean(values)), **percentiles, "max": max(values)}
