"""Measured speeds of prefill and of each tier, to choose between loading and computing."""

from collections.abc import Mapping

# Smaller samples measure latency and noise, not a rate.
_LEAST_BYTES, _LEAST_TOKENS = 4 << 20, 256
_WEIGHT = 0.25  # of a new sample
# A tier that is passed over is not measured, so its estimate improves until it is tried again.
_BENEFIT_OF_DOUBT = 0.95


class Speeds:
    def __init__(self) -> None:
        self.seconds_a_byte = dict(host=1 / 8e9, disk=1 / 1e9, peer=1 / 1e9)
        self.seconds_a_token = 1.0  # until it is measured, any load wins
        self._measured = False

    def saving(self, tokens: int, nbytes: Mapping[str, int]) -> float:
        """The seconds saved by loading these bytes of each tier in place of computing `tokens`."""
        loading = sum(self.seconds_a_byte[tier] * count for tier, count in nbytes.items())
        return tokens * self.seconds_a_token - loading

    def passed_over(self, tier: str) -> None:
        self.seconds_a_byte[tier] *= _BENEFIT_OF_DOUBT

    def record_load(self, tier: str, nbytes: int, seconds: float) -> None:
        if nbytes >= _LEAST_BYTES:
            self.seconds_a_byte[tier] += _WEIGHT * (seconds / nbytes - self.seconds_a_byte[tier])

    def record_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= _LEAST_TOKENS:
            weight, self._measured = _WEIGHT if self._measured else 1, True
            self.seconds_a_token += weight * (seconds / tokens - self.seconds_a_token)
