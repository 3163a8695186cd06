"""Holds pages and a snapshot while a prefix moves between workers. It needs no slot or queue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from disagg.engine.scheduler.lookup import NO_MATCH, Lookup
from disagg.engine.scheduler.tiers import StateRow, Tiers


@dataclass(eq=False)
class Loan:
    """A run of pages, and the state after them. A lender's are to be read; a borrower's are blank,
    and are published at the end if they have been `filled`."""

    keys: Sequence[bytes]
    lending: bool
    on_ready: Callable[[bool], object]  # called once, on the engine's thread; False is a refusal
    filled: bool = False
    pages: list[int] = field(default_factory=list)
    state: StateRow | None = None


class Loans:
    def __init__(self, tiers: Tiers, lookup: Lookup) -> None:
        self._tiers, self._lookup = tiers, lookup
        self._pages, self._snapshots = tiers.device
        self.waiting: list[Loan] = []

    def add(self, loan: Loan) -> None:
        self.waiting.append(loan)

    def admit(self) -> None:
        self.waiting = [loan for loan in self.waiting if not self._decide(loan)]

    def end(self, loan: Loan) -> None:
        if loan in self.waiting:
            self.waiting.remove(loan)
        if loan.filled:
            known, filled = self._pages.published, zip(loan.keys, loan.pages, strict=True)
            self._pages.publish({key: page for key, page in filled if key not in known})
            if loan.state:
                self._snapshots.publish({loan.keys[-1]: loan.state.unit})
            self._tiers.persist(loan.keys)
        self._pages.release(loan.pages)
        if loan.state:
            self._snapshots.release([loan.state.unit])

    def _decide(self, loan: Loan) -> bool:
        """Grants or refuses a loan. Returns False if it has to wait for an offload."""
        lookup, total = self._lookup, len(loan.keys)
        resident = self._snapshots.find(loan.keys[-1]) if loan.lending else None
        needs_row = lookup.stateful and resident is None
        # Before the match, since making room may evict from the host.
        if needs_row and self._snapshots.free and not self._snapshots.reclaim(1):
            return False
        match = lookup.longest(loan.keys) if loan.lending else NO_MATCH
        full = lookup.pages_needed(match, total) > self._pages.free
        if (
            full
            or (needs_row and not self._snapshots.free)
            or len(match.keys) < total * loan.lending
        ):
            loan.on_ready(False)
            return True
        if (pages := lookup.claim(match, total)) is None:
            return False
        loan.pages = pages
        if resident is not None:
            self._snapshots.hold([resident])
            loan.state = self._tiers.snapshot_row(resident)
        elif needs_row:
            loan.state = self._tiers.snapshot_row(*self._snapshots.take(1))
        # Even with nothing to load, every rank must first end the steps that may use these units.
        lookup.load(match, pages, loan.state if match.state else None, loan.on_ready)
        return True
