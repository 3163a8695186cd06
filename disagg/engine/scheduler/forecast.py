"""How long replies turn out to be, so that admission can leave them room to finish."""

from collections import deque

from disagg.engine.request import Request, Route

_WINDOW, _PERCENTILE = 64, 0.9
_CAUTIOUS_TOKENS = 1024


class OutputForecast:
    """`max_tokens` is often far above a reply's length, so recent replies bound it too.

    Where a preemption `recomputes`, replies are taken to be long until seen to be short. Where it
    only copies, they are taken to be short, and get half the room."""

    def __init__(self, recomputes: bool) -> None:
        self._share = 1.0 if recomputes else 0.5
        self.tokens = _CAUTIOUS_TOKENS if recomputes else 0  # the most to leave room for
        self._lengths = deque([self.tokens] * _WINDOW, _WINDOW)

    def record(self, length: int) -> None:
        self._lengths.append(length)
        self.tokens = int(self._share * sorted(self._lengths)[int(_PERCENTILE * _WINDOW)])

    def remaining(self, request: Request) -> int:
        """The tokens that a request is expected to add to its KV cache."""
        if request.route is Route.EXPORT:
            return 0
        return min(request.max_tokens - request.output_length, self.tokens)
