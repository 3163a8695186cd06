"""Copies rows between the pools and frames, in order, on one thread and its own CUDA stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from disagg.transfer.errors import TransferError
from disagg.transfer.frames import FRAME_BYTES, checksum, encode_frame
from disagg.transfer.manifest import PartRows
from disagg.v1.worker_pb2 import Frame


class Copier:
    def __init__(self, device: torch.device) -> None:
        self._device, on_gpu = device, device.type == "cuda"
        self._stream = torch.cuda.Stream(priority=-1) if on_gpu else None
        self._staging = torch.empty(FRAME_BYTES, dtype=torch.uint8, pin_memory=on_gpu)
        self._thread = ThreadPoolExecutor(1, "copier", initializer=self._enter_stream)

    def read(
        self, part: int, rows: PartRows, first_row: int, end_row: int
    ) -> asyncio.Future[bytes]:
        """These rows as an encoded frame."""

        def copy() -> bytes:
            places = rows.places(first_row, end_row)
            staged = self._staged(len(places), rows.row_bytes)
            if self._stream is None:
                np.take(rows.pool.numpy(), places, 0, out=staged.numpy(), mode="clip")
            elif len(places) == 1:  # needs no kernel, so it does not wait behind another process's
                staged.copy_(rows.pool[places[0]])
            else:
                staged.copy_(rows.pool.index_select(0, self._on_device(places)))
            return encode_frame(part, first_row, staged.view(-1).numpy().data)

        return asyncio.wrap_future(self._thread.submit(copy))

    def write(self, frame: Frame, rows: PartRows, payload: memoryview) -> asyncio.Future[None]:
        """Check the payload, then store it."""

        def copy() -> None:
            if checksum(frame.part, frame.first_row, payload) != frame.checksum:
                raise TransferError("corrupt", f"a frame of {rows.layout.part.name} is damaged")
            received = np.frombuffer(payload, np.uint8).reshape(-1, rows.row_bytes)
            places = rows.places(frame.first_row, frame.first_row + len(received))
            if self._stream is None:
                rows.pool.numpy()[places] = received
                return
            staged = self._staged(*received.shape)
            np.copyto(staged.numpy(), received)
            if len(places) == 1:
                rows.pool[places[0]].copy_(staged[0])
            else:
                rows.pool.index_copy_(0, self._on_device(places), staged.to(self._device))
            self._stream.synchronize()

        return asyncio.wrap_future(self._thread.submit(copy))

    def after_copies(self, callback: Callable[[], None]) -> None:
        """Call back on the event loop once every copy begun so far has ended. Cancelling a copy
        does not stop it, so this is the only safe time to free its pages."""
        asyncio.wrap_future(self._thread.submit(lambda: None)).add_done_callback(
            lambda _: callback()
        )

    def _enter_stream(self) -> None:
        if self._stream is not None:
            torch.cuda.set_stream(self._stream)

    def _staged(self, rows: int, row_bytes: int) -> Tensor:
        return self._staging[: rows * row_bytes].view(rows, row_bytes)

    def _on_device(self, places: np.ndarray) -> Tensor:
        return torch.from_numpy(places).to(self._device)
