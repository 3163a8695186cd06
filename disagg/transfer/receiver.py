"""The receiving end of one hand-over. It trusts nothing that a message says about placement."""

import asyncio

from disagg.transfer.copier import Copier
from disagg.transfer.errors import TransferError
from disagg.transfer.frames import FRAME_BYTES
from disagg.transfer.manifest import PartRows, manifest_of
from disagg.v1.worker_pb2 import Frame, Manifest


class Receiver:
    def __init__(self, copier: Copier, parts: list[PartRows]) -> None:
        self._copier, self._parts = copier, parts
        self._received = [0] * len(parts)
        self._agreed = False
        self._copy: asyncio.Future[None] | None = None

    def accept_manifest(self, manifest: Manifest) -> None:
        if manifest != manifest_of(self._parts):
            raise TransferError("corrupt", "the manifest does not list this request's cache")
        self._agreed = True

    async def accept_frame(self, frame: Frame, payload: memoryview) -> None:
        """Returns while the frame is still being copied, so that the next can be read."""
        if not self._agreed or frame.part >= len(self._parts):
            raise TransferError("corrupt", "a frame is not in the manifest")
        part, expected = self._parts[frame.part], self._received[frame.part]
        name = part.layout.part.name
        count, odd = divmod(len(payload), part.row_bytes)
        if frame.first_row != expected:
            raise TransferError("corrupt", f"a frame of {name} is missing or repeated")
        if odd or not 0 < count <= part.rows - expected or len(payload) > FRAME_BYTES:
            raise TransferError("corrupt", f"a frame of {name} has the wrong length")
        await self._settle()
        self._received[frame.part] += count
        self._copy = self._copier.write(frame, part, payload)

    async def finish(self) -> None:
        """Returns only if every row of every part is in place."""
        await self._settle()
        for part, received in zip(self._parts, self._received, strict=True):
            if received != part.rows:
                name = part.layout.part.name
                raise TransferError("corrupt", f"{received} of {part.rows} rows of {name} arrived")

    async def close(self) -> None:
        """Wait out the last copy, whatever became of it."""
        if self._copy:
            await asyncio.gather(self._copy, return_exceptions=True)

    async def _settle(self) -> None:
        if self._copy:
            await self._copy
