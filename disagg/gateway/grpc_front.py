"""disagg.v1.Inference, with health checks and reflection."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from disagg import rpc
from disagg.gateway.core import Core
from disagg.v1 import inference_pb2 as pb
from disagg.v1.inference_pb2_grpc import add_InferenceServicer_to_server

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name


class GrpcFront:
    def __init__(self, core: Core) -> None:
        self._core, self._health = core, health.aio.HealthServicer()
        self.server = rpc.new_server()
        add_InferenceServicer_to_server(self, self.server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        services = SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(services, self.server)

    async def set_ready(self, ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", SERVICE):
            await self._health.set(service, states.SERVING if ready else states.NOT_SERVING)

    async def Generate(
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> None:
        async with rpc.aborting(context):
            await self._core.generate(request, context.write)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: grpc.aio.ServicerContext
    ) -> pb.GetModelInfoResponse:
        card, fleet = self._core.card, self._core.fleet
        async with rpc.aborting(context):
            limits = fleet.limits or await fleet.wait_until_ready()
        return pb.GetModelInfoResponse(
            name=card.name, model_type=card.model_type, **limits._asdict()
        )
