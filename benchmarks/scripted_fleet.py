"""A controller and a decode worker that run no model, so that a gateway can be measured alone."""

import asyncio
import struct
import time
from multiprocessing.connection import Connection
from pathlib import Path

import grpc

from disagg import __version__
from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.settings import GatewayConfig
from disagg.gateway.model_info import pack_model_files
from disagg.v1 import controller_pb2 as pb
from disagg.v1.controller_pb2_grpc import ControllerServicer, add_ControllerServicer_to_server
from disagg.v1.inference_pb2 import FINISH_REASON_LENGTH, PromptLogprobs
from disagg.v1.worker_pb2 import DecodeEvent, DecodeRequest, Job

MAX_SEQS, MAX_QUEUE, STEP_SECONDS = 256, GatewayConfig().max_queue, 0.02
TOKEN = 100  # every reply repeats it
_TEMPLATE = Path(__file__).with_name("chat_template.jinja")

Context = grpc.aio.ServicerContext


class ScriptedFleet(ControllerServicer):
    """The worker queues and refuses as a real one does, and gives each request a token a step."""

    def __init__(self, folder: Path) -> None:
        self._files = pack_model_files(folder, "scripted", str(_TEMPLATE))
        self.fleet = pb.Fleet(release=__version__, models={0: pb.Model(digest=self._files.digest)})
        self._slots, self._open = asyncio.Semaphore(MAX_SEQS), 0

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:
        await context.write(self.fleet)
        await asyncio.Event().wait()

    async def GetModelFiles(self, request: object, context: Context) -> pb.ModelFiles:
        return self._files

    async def Generate(self, request: DecodeRequest, context: Context) -> None:
        async with rpc.aborting(context):
            if self._open >= MAX_SEQS + MAX_QUEUE:
                raise rpc.CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
        self._open += 1
        try:
            await context.send_initial_metadata([(rpc.ACCEPTED, "1")])
            async with self._slots:
                await _stream(request.job, context)
        finally:
            self._open -= 1


async def _stream(job: Job, context: Context) -> None:
    """Tokens that come due during a write go out together in the next."""
    count, step = job.max_tokens - len(job.tokens) + job.prompt_length, DecodeEvent()
    step.token_ids.append(TOKEN)
    if job.HasField("logprobs"):
        step.logprobs.add(top_ids=range(job.logprobs), top_logprobs=[-1.1] * job.logprobs)
    scores, began, sent = _prompt_scores(job), time.monotonic(), 0
    while sent < count:
        await asyncio.sleep(STEP_SECONDS)
        due = min(count, sent + 256, int((time.monotonic() - began) / STEP_SECONDS))
        event = DecodeEvent()
        for _ in range(sent, due):
            event.MergeFrom(step)
        if (sent := due) == count:
            event.finish = FINISH_REASON_LENGTH
        await context.write(b"".join([*scores, event.SerializeToString()]))
        scores = []


def _prompt_scores(job: Job) -> list[bytes]:
    """The parts of a serialized DecodeEvent. With protobuf, making the largest would stall this
    process for as long as reading it stalls the gateway, and the two pauses would add up."""
    if not job.HasField("prompt_logprobs") or len(job.tokens) != job.prompt_length:
        return []
    rows, width, score = job.prompt_length - 1, job.prompt_logprobs, struct.pack("<f", -1.1)
    ids = b"".join(map(_varint, range(width)))
    arrays = (
        _field(PromptLogprobs.LOGPROBS_FIELD_NUMBER, [score * rows])
        + _field(PromptLogprobs.TOP_IDS_FIELD_NUMBER, [ids] * rows)
        + _field(PromptLogprobs.TOP_LOGPROBS_FIELD_NUMBER, [score * width] * rows)
    )
    return _field(DecodeEvent.PROMPT_LOGPROBS_FIELD_NUMBER, arrays)


def _field(number: int, parts: list[bytes]) -> list[bytes]:
    return [_varint(number << 3 | 2), _varint(sum(map(len, parts))), *parts]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def serve(folder: Path, endpoint: pb.Endpoint, secret: str, parent: Connection) -> None:
    """The body of a process. Sends the controller's address to `parent`."""

    async def run() -> None:
        scripted, listener = ScriptedFleet(folder), rpc.Listener.internal(credentials)
        add_ControllerServicer_to_server(scripted, listener.server)
        generate: grpc.RpcMethodHandler[DecodeRequest, bytes]
        generate = grpc.unary_stream_rpc_method_handler(scripted.Generate, DecodeRequest.FromString)
        decode = grpc.method_handlers_generic_handler("disagg.v1.Decode", {"Generate": generate})
        listener.server.add_generic_rpc_handlers([decode])
        endpoint.address = await listener.start("127.0.0.1")
        ready = pb.WORKER_STATE_READY
        scripted.fleet.workers.add(id="decode-0", role="decode", state=ready, endpoint=endpoint)
        parent.send(endpoint.address)
        await listener.server.wait_for_termination()

    credentials = ClusterCredentials(secret)
    asyncio.run(run())
