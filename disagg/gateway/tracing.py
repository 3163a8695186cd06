"""OpenTelemetry traces of requests, configured by its standard environment variables.

The gateway writes every span. Workers report how long their stages took, so they need neither the
library nor the same clock. While tracing is off, nothing of OpenTelemetry is imported.
"""

import asyncio
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from disagg import __version__
from disagg.common.errors import ConfigError
from disagg.common.metrics import STAGES
from disagg.common.rpc import CallError
from disagg.gateway.errors import loggable_cause
from disagg.v1.inference_pb2 import FinishReason, GenerateRequest

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Span

    from disagg.gateway.completion import Completion

log = logging.getLogger(__name__)

_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}
_LONGEST_VALUE = 300
# The Completion of the `generate` span that a task is in, once there is one.
_followed: ContextVar["list[Completion] | None"] = ContextVar("followed", default=None)


@cache
def provider() -> "TracerProvider | None":
    """The process's provider, or None if tracing is off. It sends what is left at exit."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "none")
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if exporter != "otlp":
        raise ConfigError(f"OTEL_TRACES_EXPORTER is {exporter}; it must be otlp or none")
    if (protocol := _otlp("PROTOCOL") or "http/protobuf") not in _EXPORTERS:
        raise ConfigError(f"the OTLP protocol is {protocol}; it must be http/protobuf or grpc")
    try:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        otlp = import_module(
            f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter"
        )
    except ImportError:  # a cluster may set the variables in every pod
        log.warning("an OTLP collector is configured, but tracing needs disagg[otel]")
        return None
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "disagg"}))
    made = TracerProvider(resource=resource)
    made.add_span_processor(BatchSpanProcessor(otlp.OTLPSpanExporter()))
    return made


def server_span(
    name: str, headers: Mapping[str, Any], attributes: Mapping[str, str]
) -> AbstractContextManager["Span | None"]:
    """The span of an HTTP request or a gRPC call, which continues any trace in its headers."""
    if provider() is None:
        return nullcontext()
    from opentelemetry.propagate import extract
    from opentelemetry.trace import SpanKind

    return _span(name, context=extract(headers), kind=SpanKind.SERVER, attributes=attributes)


def generate_span(request: GenerateRequest) -> AbstractContextManager[None]:
    """The span of one choice. However that ends, it has a child for each stage that it reached."""
    return nullcontext() if provider() is None else _generate_span(request)


def follow(completion: "Completion") -> None:
    if (followed := _followed.get()) is not None:
        followed.append(completion)


def add_event(name: str, attributes: Mapping[str, str] | None = None) -> None:
    """Marks this moment in the current `generate` span."""
    if _followed.get() is not None:
        from opentelemetry.trace import get_current_span

        get_current_span().add_event(name, attributes)


def set_error(span: "Span", kind: str, cause: str | None = None) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, cause)


def _otlp(setting: str) -> str | None:
    names = (f"OTEL_EXPORTER_OTLP_{signal}{setting}" for signal in ("TRACES_", ""))
    return next(filter(None, map(os.environ.get, names)), None)


@cache
def _tracer(of: "TracerProvider") -> Any:
    return of.get_tracer("disagg", __version__)


@contextmanager
def _span(name: str, **options: Any) -> Iterator["Span"]:
    """The library would record an exception's message, which may quote a prompt."""
    with _tracer(provider()).start_as_current_span(
        name, record_exception=False, set_status_on_exception=False, **options
    ) as span:
        try:
            yield span
        except CallError as error:
            set_error(span, error.code.name, loggable_cause(error)[:_LONGEST_VALUE])
            raise
        except (asyncio.CancelledError, ConnectionError):
            span.set_attribute("disagg.cancelled", True)
            raise
        except Exception as error:
            set_error(span, type(error).__name__)
            raise


@contextmanager
def _generate_span(request: GenerateRequest) -> Iterator[None]:
    with _span("generate") as span:
        token = _followed.set(followed := list["Completion"]())
        try:
            yield
        finally:
            _followed.reset(token)
            span.set_attribute("disagg.request_id", request.request_id[:_LONGEST_VALUE])
            if followed and span.is_recording():
                _describe(span, followed[0])


def _describe(span: "Span", completion: "Completion") -> None:
    usage, seconds = completion.usage, completion.stage_seconds()
    span.set_attributes({
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "disagg.cached_tokens": usage.cached_tokens,
        "disagg.transferred_tokens": usage.transferred_tokens,
    })  # fmt: skip
    if completion.finish:
        reason = FinishReason.Name(completion.finish).removeprefix("FINISH_REASON_").lower()
        span.set_attribute("gen_ai.response.finish_reasons", [reason])
    start = time.time_ns() - int(1e9 * (time.perf_counter() - completion.arrived))
    for stage in STAGES:
        end = start + int(1e9 * seconds[stage])
        # A gateway that reads the first token late may get the others with it.
        if end > start or (stage == "decode" and usage.completion_tokens):
            _tracer(provider()).start_span(stage, start_time=start).end(end)
            start = end
