"""Self-check probes of norms, hyper-connections and attention residuals."""

from torch import Tensor

from disagg_kernels.checks.draw import Draw
from disagg_kernels.hyper_connections import Connection, Mixing, Written
from disagg_kernels.operation import Form
from disagg_kernels.rounding import Activations

EPS = 1e-5


def rms_norm(
    run: Form,
    draw: Draw,
    heads: int,
    width: int,
    rounding: int | None = None,
    fp32_weight: bool | None = None,
) -> list[Activations]:
    weight = draw.fp32(width) if fp32_weight else draw.normal(width)
    if heads > 1:
        return [run(draw.columns(draw.tokens, heads, width), weight, EPS)]
    x, addend = draw.normal(draw.tokens, width), draw.normal(draw.tokens, width)
    return [run(x, weight, EPS, None, rounding), run(x, weight, EPS, addend, rounding), x]


def hyper_read(
    run: Form, draw: Draw, streams: int, hidden: int, rounds: int, rounding: int | None = None
) -> list[Activations]:
    logits, x = streams * (streams + 2), draw.normal(draw.tokens, streams, hidden)
    projection = draw.normal(logits, streams * hidden) * (streams * hidden) ** -0.5
    connection = Connection(projection, draw.fp32(logits), draw.uniform(0.5, 1, 3), 1e-6, rounds)
    weight, results = draw.normal(hidden), []
    for written in (None, _written(draw, streams, hidden)):
        read, mixing = run(x, connection, weight, EPS, written, rounding)
        results += [read, *mixing]
    return [*results, x]


def hyper_write(run: Form, draw: Draw, streams: int, hidden: int) -> list[Tensor]:
    return [run(draw.normal(draw.tokens, streams, hidden), *_written(draw, streams, hidden))]


def depth_read(
    run: Form, draw: Draw, hidden: int, rounding: int | None = None
) -> list[Activations]:
    x, addend = draw.normal(draw.tokens, hidden), draw.normal(draw.tokens, hidden)
    bank, query = draw.normal(3, draw.tokens, hidden), draw.fp32(hidden) * hidden**-0.5
    return [run(x, addend, bank, 2, query, draw.normal(hidden), EPS, rounding), x]


def _written(draw: Draw, streams: int, hidden: int) -> Written:
    write = draw.uniform(0, 2, draw.tokens, streams)
    carry = draw.uniform(0, 2 / streams, draw.tokens, streams, streams)
    return Written(draw.normal(draw.tokens, hidden), Mixing(write, carry))
