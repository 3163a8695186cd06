"""The gRPC server: disagg.v1.Inference, health checks and reflection."""

import asyncio
from functools import partial

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from disagg.common import rpc
from disagg.gateway import tracing
from disagg.gateway.api.authentication import Authentication
from disagg.gateway.core import GatewayCore
from disagg.gateway.process import before_long_text
from disagg.gateway.request_size import Counts
from disagg.gateway.routing.admission import LARGE_BYTES, release
from disagg.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
# gRPC tells a message's size only once it has all of it, so the bound is on how many it is reading.
# The event loop copies those that end together, one after another.
MAX_READS, READ_SECONDS = 2, 1.0
# Until a message is read, its sender can send only this much of it.
_WINDOW = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 64 << 10}


class GrpcServer:
    def __init__(self, core: GatewayCore, auth: Authentication) -> None:
        self._core, self._health = core, health.aio.HealthServicer()
        options = _WINDOW | {"grpc.max_receive_message_length": core.admission.max_request_bytes}
        self.listener = rpc.Listener(auth.api, auth.tls, [health.SERVICE_NAME], options)
        self._reads = asyncio.Semaphore(MAX_READS)
        self.server = self.listener.server
        methods: dict[str, grpc.RpcMethodHandler] = {
            # Read and parsed in the handler, which can wait, and give a failure the right status.
            "Generate": grpc.stream_stream_rpc_method_handler(
                self.Generate, None, pb.GenerateResponse.SerializeToString
            ),
            "GetModelInfo": grpc.unary_unary_rpc_method_handler(
                self.GetModelInfo, None, pb.GetModelInfoResponse.SerializeToString
            ),
        }
        self.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, methods)]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        services = SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(services, self.server)

    async def set_ready(self, ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", SERVICE):
            await self._health.set(service, states.SERVING if ready else states.NOT_SERVING)

    async def Generate(self, _: object, context: grpc.aio.ServicerContext) -> None:
        async with rpc.aborting(context):
            try:
                await self._generate(context)
            except rpc.CallError as error:
                release(error)
                raise

    async def _generate(self, context: grpc.aio.ServicerContext) -> None:
        method, headers = f"{SERVICE}/Generate", dict(context.invocation_metadata() or ())
        with tracing.server_span(
            method, headers, {"rpc.system.name": "grpc", "rpc.method": method}
        ):
            request, size = await self._request(context)
            with tracing.generate_span(request):
                await self._core.generate(request, size, context.write)

    async def _request(self, context: grpc.aio.ServicerContext) -> tuple[pb.GenerateRequest, int]:
        message = await self._read(context)
        parse = partial(_parse, message)  # quick, unless it has very many fields for its size
        return await self._core.admission.parse(len(message), parse, LARGE_BYTES), len(message)

    async def _read(self, context: grpc.aio.ServicerContext) -> bytes:
        async with self._reads:
            reading = asyncio.ensure_future(context.read())
            try:
                while not (await asyncio.wait([reading], timeout=READ_SECONDS))[0]:
                    if self._reads.locked():
                        details = "the request is arriving slowly, and others wait to be read"
                        raise rpc.CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
            finally:
                reading.cancel()
        if (message := reading.result()) is grpc.aio.EOF:
            raise rpc.CallError(grpc.StatusCode.INVALID_ARGUMENT, "the call has no message")
        return message

    async def GetModelInfo(
        self, message: bytes, context: grpc.aio.ServicerContext
    ) -> pb.GetModelInfoResponse:
        fleet = self._core.fleet
        async with rpc.aborting(context):
            limits = fleet.limits or await fleet.wait_until_ready()
        model_info = self._core.model_info
        return pb.GetModelInfoResponse(
            name=model_info.name, model_type=model_info.model_type, **limits._asdict()
        )


def _parse(message: bytes) -> pb.GenerateRequest:
    if len(message) > LARGE_BYTES:
        Counts().add_protobuf(memoryview(message))
    before_long_text(len(message))
    try:
        return pb.GenerateRequest.FromString(message)
    except DecodeError:
        details = "the message is no GenerateRequest, or has text that is not UTF-8"
        raise rpc.CallError(grpc.StatusCode.INVALID_ARGUMENT, details) from None
