"""Structured logging: one line for each event, as text or as JSON."""

import json
import logging
import re
import sys
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, TypeVar

from disagg.common.settings import GatewayConfig

# One line for each request, in each process that it passes through.
request_log = logging.getLogger("disagg.requests")

_Config = TypeVar("_Config", bound=GatewayConfig)


def fields(**values: Any) -> dict[str, Any]:
    """Named fields of a log line, to pass as `extra`."""
    return {"fields": values}


def with_log_format(config: _Config) -> _Config:
    """Resolves --log-format auto, here, since the other processes' lines go to this stderr."""
    if config.log_format != "auto":
        return config
    return replace(config, log_format="text" if sys.stderr.isatty() else "json")


def log_to_stderr(process: str, config: GatewayConfig) -> None:
    logger, handler = logging.getLogger("disagg"), logging.StreamHandler()
    handler.setFormatter((_Json if config.log_format == "json" else _Text)(process))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    request_log.setLevel(logging.WARNING if config.no_request_log else logging.INFO)


class _Text(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s {process}: %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        named = getattr(record, "fields", {}).items()
        return super().formatMessage(record) + "".join(f" {k}={_word(v)}" for k, v in named)


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _word(value: Any) -> str:
    """Quotes a value unless it is plain, so that a client's request id cannot forge a line."""
    return str(value) if re.fullmatch(r"[\w.:/-]+", str(value), re.ASCII) else json.dumps(value)
