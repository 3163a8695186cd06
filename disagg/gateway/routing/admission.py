"""Admission control: bounded queues for the tokenizer and for requests that await a worker."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from disagg.common.rpc import CallError
from disagg.gateway.chat.reply_parser import ReplyParser
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.validation import Limits, prepare
from disagg.v1.inference_pb2 import GenerateRequest
from disagg.v1.worker_pb2 import Job

# Large requests have threads of their own, so that a small one never waits behind them.
LARGE_BYTES = 64 << 10
LARGE_THREADS = 2
MAX_BACKLOG_BYTES = 256 << 20


class Admission:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._large = ThreadPoolExecutor(LARGE_THREADS, "tokenizer")
        self._backlog_bytes = self._waiting = 0

    async def tokenize(
        self, request: GenerateRequest, size: int, model_info: ModelInfo, limits: Limits
    ) -> tuple[Job, ReplyParser | None]:
        threads = self._large if size > LARGE_BYTES else None
        if threads and self._backlog_bytes + size > MAX_BACKLOG_BYTES:
            message = f"the tokenizer's queue is full ({MAX_BACKLOG_BYTES >> 20} MiB of prompts)"
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        self._backlog_bytes += size
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(threads, prepare, request, model_info, limits)
        finally:
            self._backlog_bytes -= size

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Holds a place in the queue of new requests that wait for a decode worker."""
        if self._waiting >= max(self._max_queue, 1):
            message = f"the queue is full (--max-queue {self._max_queue}), and no worker is ready"
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
