"""The sending end of one hand-over."""

from collections.abc import Awaitable, Callable, Iterator

from disagg.transfer.copier import Copier
from disagg.transfer.frames import FRAME_BYTES
from disagg.transfer.manifest import PartRows, manifest_of
from disagg.v1.worker_pb2 import PrefillEvent


class Sender:
    def __init__(
        self, copier: Copier, parts: list[PartRows], write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._copier, self._parts, self._write = copier, parts, write
        self._sent = [0] * len(parts)

    async def send_manifest(self) -> None:
        await self._write(PrefillEvent(manifest=manifest_of(self._parts)).SerializeToString())

    async def send_pages(self, finished: int) -> None:
        """What is still unsent of the first `finished` pages, which no later chunk changes."""
        await self._send([p.rows_in(finished) if p.layout.part.paged else 0 for p in self._parts])

    async def send_rest(self) -> None:
        await self._send([part.rows for part in self._parts])

    async def _send(self, ends: list[int]) -> None:
        """Each frame is copied while the one before it is written; no more are held than that."""
        previous = None
        for part, first, end in self._frames(ends):
            copy = self._copier.read(part, self._parts[part], first, end)
            if previous:
                await self._write(await previous)
            previous = copy
        if previous:
            await self._write(await previous)
        self._sent = ends

    def _frames(self, ends: list[int]) -> Iterator[tuple[int, int, int]]:
        for part, end in enumerate(ends):
            step = FRAME_BYTES // self._parts[part].row_bytes
            for first in range(self._sent[part], end, step):
                yield part, first, min(first + step, end)
