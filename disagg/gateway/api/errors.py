"""HTTP errors: their translation from gRPC errors, their JSON bodies and their log line."""

from collections.abc import Mapping
from typing import Any

import grpc

from disagg.common.logs import fields, request_log
from disagg.common.rpc import CallError
from disagg.gateway.errors import ContextLengthError, FieldError, loggable_cause
from disagg.gateway.request_size import TooLarge

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_ANTHROPIC_TYPES = _TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_CONTEXT_LENGTH = "context_length_exceeded"
_LOGGED_CHARACTERS = 300


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code or _CODES.get(status)
        self._cause = message

    @classmethod
    def of(cls, error: CallError, params: Mapping[str, str] = {}) -> "ApiError":
        """Translates an error. `params` gives the API's names for GenerateRequest's fields."""
        translated = cls._translate(error, params)
        translated._cause = loggable_cause(error)
        return translated

    @classmethod
    def _translate(cls, error: CallError, params: Mapping[str, str]) -> "ApiError":
        if isinstance(error, TooLarge):
            return cls(str(error), status=413)
        if not isinstance(error, FieldError) or error.field == "request_id":  # that is a header
            return cls(str(error), status=_STATUSES.get(error.code, 500))
        param = params.get(error.field, error.field.rpartition(".")[2])
        if not isinstance(error, ContextLengthError):
            return cls(param + error.detail, param)
        # Agents shorten their history when they see this code, or these words.
        message = f"{param}{error.detail} (the model's maximum context length)"
        return cls(message, param, code=_CONTEXT_LENGTH)

    def body(self) -> dict[str, Any]:
        """The error in OpenAI's format, which the admin routes use too."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        return {"error": dict(message=str(self), type=kind, param=self.param, code=self.code)}

    def anthropic_body(self) -> dict[str, Any]:
        """The error in Anthropic's format."""
        # Claude Code shortens its history when it sees these words.
        message = ("prompt is too long: " if self.code == _CONTEXT_LENGTH else "") + str(self)
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def log(self, path: str) -> None:
        cause, path = self._cause[:_LOGGED_CHARACTERS], path[:_LOGGED_CHARACTERS]
        request_log.warning(
            "request refused", extra=fields(path=path, status=self.status, cause=cause)
        )
