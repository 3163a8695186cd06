"""--address is a gateway's HTTP address. Commands that use gRPC ask it where that listens."""

from pathlib import Path
from typing import NamedTuple

from disagg.client import DEFAULT_ADDRESS
from disagg.common.errors import DisaggError
from disagg.launcher.admin_client import GatewayHttp


class GrpcTarget(NamedTuple):
    address: str
    tls: bool | Path  # as the client takes it
    http: GatewayHttp | None  # if --address was the HTTP one


def grpc_target(address: str | None, tls: bool, tls_ca: Path | None) -> GrpcTarget:
    """An address that is no URL, and has no gateway's HTTP behind it, is taken as the gRPC one."""
    if address is None:
        return GrpcTarget(DEFAULT_ADDRESS, tls_ca or tls, None)
    http = GatewayHttp(address, tls_ca, tls)
    try:
        return GrpcTarget(http.grpc_address(), tls_ca or tls or http.url.startswith("https:"), http)
    except DisaggError:
        if address.startswith(("http://", "https://")):
            raise
        return GrpcTarget(address, tls_ca or tls, None)
