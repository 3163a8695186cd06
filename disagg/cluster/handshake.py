"""The controller's checks of a worker or gateway that joins the fleet."""

import grpc

from disagg.common.errors import other_release
from disagg.common.rpc import CallError
from disagg.v1.controller_pb2 import Endpoint, Fleet, WatchRequest


def check_gateway(fleet: Fleet, request: WatchRequest) -> None:
    """Refuses a gateway of another release."""
    if problem := other_release("the gateway", request.release, "the fleet", fleet.release):
        raise CallError(grpc.StatusCode.FAILED_PRECONDITION, problem)


def admit_worker(fleet: Fleet, name: str, endpoint: Endpoint, generation: int = 0) -> str:
    """Returns why the worker may not join, or "". A model's first worker sets its fingerprint.

    Without this check, failover could move a request to a worker with other weights.
    """
    own, shared = endpoint.fingerprint, fleet.models[generation].fingerprint
    if problem := other_release(name, own.get("release", ""), "the fleet", fleet.release):
        return problem
    if not shared:
        shared.update(own)
    different = [key for key in sorted(shared) if own.get(key) != shared[key]]
    named = "; ".join(f"{key} is {own.get(key)}, not {shared[key]}" for key in different)
    return named and f"{name} differs from the fleet: {named}"
