"""The receiving end of one hand-over. It trusts nothing that a message says about placement."""

import asyncio

from prometheus_client import Counter

from disagg.transfer.copier import Copier
from disagg.transfer.errors import TransferError
from disagg.transfer.frames import FRAME_BYTES, decode_event, first_token_checksum
from disagg.transfer.manifest import PartRows, manifest_of
from disagg.v1.worker_pb2 import FirstToken, Frame, Job, Manifest


class Receiver:
    def __init__(self, copier: Copier, parts: list[PartRows], job: Job, moved: Counter) -> None:
        self._copier, self._parts, self._job, self._moved_bytes = copier, parts, job, moved
        self._received = [0] * len(parts)
        self._agreed = self._has_first_token = False
        self._copy: asyncio.Future[None] | None = None

    async def accept(self, message: bytes) -> FirstToken | None:
        """Takes each message of the stream in turn, and returns the first token when it comes."""
        event, payload = decode_event(message)
        match event.WhichOneof("event"):
            case "manifest":
                self._accept_manifest(event.manifest)
            case "frame":
                await self._accept_frame(event.frame, payload)
            case "first_token":
                self._accept_first_token(event.first_token)
                return event.first_token
        return None

    def _accept_manifest(self, manifest: Manifest) -> None:
        if self._agreed or manifest != manifest_of(self._parts):
            raise TransferError("corrupt", "the manifest does not list this request's cache")
        self._agreed = True

    def _accept_first_token(self, token: FirstToken) -> None:
        if self._has_first_token or token.checksum != first_token_checksum(token, self._job):
            raise TransferError("corrupt", "the first token is damaged or repeated")
        self._has_first_token = True

    async def _accept_frame(self, frame: Frame, payload: memoryview) -> None:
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
        self._moved_bytes.inc(len(payload))

    async def finish(self) -> None:
        """Returns only if the first token has come, and every row of every part is in place."""
        await self._settle()
        for part, received in zip(self._parts, self._received, strict=True):
            if received != part.rows:
                name = part.layout.part.name
                raise TransferError("corrupt", f"{received} of {part.rows} rows of {name} arrived")
        if not self._has_first_token:
            raise TransferError("corrupt", "the first token never arrived")

    async def close(self) -> None:
        """Wait out the last copy, whatever became of it."""
        if self._copy:
            await asyncio.gather(self._copy, return_exceptions=True)

    async def _settle(self) -> None:
        if self._copy:
            await self._copy
