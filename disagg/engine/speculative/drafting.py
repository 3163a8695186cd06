"""Speculative decoding on the host: how many draft tokens a step verifies, and n-gram drafts."""

from weakref import WeakKeyDictionary

from disagg.engine.plan import Work
from disagg.engine.request import Request
from disagg.engine.speculative.draft_length import DraftLength
from disagg.engine.speculative.ngram import NgramIndex


class Drafting:
    """Steps have `most` draft tokens, or with `auto` as many as pay. Without an MTP layer, they
    are n-gram drafts, and a step in which no request has any is a plain one."""

    def __init__(self, most: int, *, auto: bool, mtp: bool) -> None:
        self._most, self._mtp = most, mtp
        self.length = DraftLength() if auto else None
        self._indexes: WeakKeyDictionary[Request, NgramIndex] = WeakKeyDictionary()
        self._proposed = 0  # by the MTP layer, in the last step that decoded

    def add_drafts(self, plan: dict[Request, Work]) -> int:
        """Settles each decode's drafts, and returns how many the step verifies for each."""
        decodes = {request: work for request, work in plan.items() if work.decoding}
        if not self._mtp:
            decodes = {r: self._looked_up(r, work) for r, work in decodes.items()}
        available = [work.drafts for work in decodes.values()]
        if self._mtp:  # one that can use none now, as at a page's end, may in the next step
            available = [self._most * request.takes_drafts for request in decodes]
        length = 0
        if any(available):
            length = self.length.choose(available) if self.length else self._most
        usable = min(length, self._proposed) if self._mtp else length
        for request, work in decodes.items():
            plan[request] = work._replace(drafts=usable) if work.drafts > usable else work
        self._proposed = length if decodes else self._proposed
        return length

    def _looked_up(self, request: Request, work: Work) -> Work:
        """The step's own first token may still be pending, and is then guessed too."""
        if not work.drafts:
            return work
        if (index := self._indexes.get(request)) is None:
            index = self._indexes[request] = NgramIndex()
        tokens = index.following(request.tokens, request.pending + work.drafts)[request.pending :]
        return work._replace(drafts=len(tokens), draft_tokens=tokens)
