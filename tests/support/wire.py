"""A TCP relay. Once cut it moves nothing and closes nothing, as a pulled cable does."""

import asyncio
import contextlib


class Wire:
    def __init__(self, target):
        self._host, _, self._port = target.rpartition(":")
        self._whole, self._writers = asyncio.Event(), []
        self._whole.set()

    def cut(self):
        self._whole.clear()

    def mend(self):
        self._whole.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.mend()
        for writer in self._writers:
            writer.close()

    async def _join(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection(self._host, self._port)
            self._writers += writer, far_writer
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                await self._whole.wait()
                writer.write(data)
                await writer.drain()
        await self._whole.wait()
        writer.close()
