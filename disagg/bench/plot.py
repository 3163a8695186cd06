"""Plots a benchmark run: TTFT, inter-token latency and the time in each stage."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from disagg.bench.load import Timing
from disagg.bench.summary import first_token_ms, inter_token_ms
from disagg.common.metrics import STAGES


def save_plot(timings: Sequence[Timing], file: Path) -> None:
    done = sorted((timing for timing in timings if not timing.error), key=lambda t: t.sent)
    figure = Figure(figsize=(13, 4), layout="constrained")
    first, gaps, stages = figure.subplots(1, 3)
    first.scatter([timing.sent for timing in done], [first_token_ms(t) for t in done], s=8)
    first.set(title="Time to first token", xlabel="sent at (s)", ylabel="ms", ylim=(0, None))
    if between := [gap for timing in done for gap in inter_token_ms(timing)]:
        percentiles = np.linspace(0, 100, 401)
        gaps.plot(percentiles, np.percentile(between, percentiles))
    gaps.set(title="Inter-token latency", xlabel="percentile", ylabel="ms", ylim=(0, None))
    layers = [[1e3 * timing.stages.get(stage, 0) for timing in done] for stage in STAGES]
    stages.stackplot(range(len(done)), layers, labels=STAGES, step="mid")
    stages.set(title="Stages", xlabel="request, in order of sending", ylabel="ms")
    stages.legend(reverse=True, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(file)
