import json
import logging

import pytest

from disagg.common.logs import fields, log_to_stderr, request_log, with_log_format
from disagg.common.settings import GatewayConfig


@pytest.fixture
def logged(capsys, monkeypatch):
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger := logging.getLogger("disagg"), name, getattr(logger, name))

    def lines(**settings):
        log_to_stderr("here", with_log_format(GatewayConfig(**settings)))
        request_log.info("taken", extra=fields(request_id="a\nb", tokens=3))
        return capsys.readouterr().err.splitlines()

    yield lines
    request_log.setLevel(logging.NOTSET)


def test_a_clients_id_cannot_start_a_line(logged):
    (text,), (line,) = logged(log_format="text"), map(json.loads, logged())
    assert text.endswith(r'here: taken request_id="a\nb" tokens=3')
    assert line.pop("time")
    assert line == dict(level="info", process="here", message="taken", request_id="a\nb", tokens=3)
    assert not logged(no_request_log=True)
