"""Peers of another release are refused, with no Ray."""

import pytest

from disagg import __version__
from disagg.cluster.handshake import admit_worker, check_gateway
from disagg.common import rpc
from disagg.common.errors import ConfigError
from disagg.v1.controller_pb2 import Endpoint, Fleet
from disagg.v1.controller_pb2_grpc import ControllerServicer, add_ControllerServicer_to_server
from tests.support.fleet import HOST, local_fleet, on_a_loop


def worker(**fingerprint):
    return Endpoint(fingerprint=fingerprint)


def test_a_worker_must_have_the_fleets_release_and_weights():
    fleet = Fleet(release="2.0")
    refusal = admit_worker(fleet, "decode-0", worker(release="1.0", weights="b"))
    assert "decode-0 runs disagg 1.0, but the fleet runs 2.0" in refusal
    assert "an older release" in admit_worker(fleet, "decode-0", worker(weights="b"))
    assert not admit_worker(fleet, "decode-0", worker(release="2.0", weights="a"))
    refusal = admit_worker(fleet, "decode-1", worker(release="2.0", weights="b"))
    assert refusal == "decode-1 differs from the fleet: weights is b, not a"
    assert not admit_worker(fleet, "decode-1", worker(release="2.0", weights="b"), generation=1)
    assert admit_worker(fleet, "decode-2", worker(release="2.0", weights="a"), generation=1)


@pytest.mark.parametrize(
    ("release", "named"),
    [
        ("9.9", f"the gateway runs disagg {__version__}, but the fleet runs 9.9"),
        ("", f"the controller runs an older release, but this gateway runs {__version__}"),
    ],
)
@on_a_loop
async def test_a_gateway_must_have_the_fleets_release(checkpoint, release, named):
    class Controller(ControllerServicer):
        async def Watch(self, request, context):
            if release:  # a controller that names no release checks none
                async with rpc.aborting(context):
                    check_gateway(Fleet(release=release), request)
            await context.write(Fleet(release=release))

    async with local_fleet(checkpoint("llama")) as fleet:
        assert not admit_worker(Fleet(release=__version__), "", fleet.members["decode"].endpoint)
        listener = rpc.Listener.internal(fleet.credentials)
        add_ControllerServicer_to_server(Controller(), listener.server)
        try:
            with pytest.raises(ConfigError, match=named):
                await fleet.gateway.follow(await listener.start(HOST))
        finally:
            await listener.server.stop(None)
