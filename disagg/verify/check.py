"""One line of `disagg verify`: an error and its limit."""

from collections.abc import Sequence
from typing import NamedTuple


class Check(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "MISMATCH"
        return f"{verdict:9}{self.name}: {self.error:.3g} (limit {self.limit:.3g})"


def report(checks: Sequence[Check]) -> bool:
    """Prints the checks. Returns whether there were any, and all passed."""
    for check in checks:
        print(check)
    return bool(checks) and all(check.passed for check in checks)
