"""The gRPC server: disagg.v1.Inference, health checks and reflection."""

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from disagg.common import rpc
from disagg.gateway.api.authentication import Authentication
from disagg.gateway.core import GatewayCore
from disagg.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name


class GrpcServer:
    def __init__(self, core: GatewayCore, auth: Authentication) -> None:
        self._core, self._health = core, health.aio.HealthServicer()
        self.listener = rpc.Listener(auth.api, auth.tls, public=[health.SERVICE_NAME])
        self.server = self.listener.server
        methods: dict[str, grpc.RpcMethodHandler] = {
            # Parsed in the handler, where a failure can be given the right status.
            "Generate": grpc.unary_stream_rpc_method_handler(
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

    async def Generate(self, message: bytes, context: grpc.aio.ServicerContext) -> None:
        async with rpc.aborting(context):
            try:
                request = pb.GenerateRequest.FromString(message)
            except DecodeError:
                details = "the message is no GenerateRequest, or has text that is not UTF-8"
                raise rpc.CallError(grpc.StatusCode.INVALID_ARGUMENT, details) from None
            await self._core.generate(request, len(message), context.write)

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
