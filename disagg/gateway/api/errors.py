"""HTTP errors, and their translation from the gateway's gRPC errors."""

from collections.abc import Mapping
from typing import Any

import grpc

from disagg.common.rpc import CallError
from disagg.gateway.errors import ContextLengthError, FieldError

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code or _CODES.get(status)

    @classmethod
    def of(cls, error: CallError, params: Mapping[str, str] = {}) -> "ApiError":
        """Translates an error. `params` gives the API's names for GenerateRequest's fields."""
        if not isinstance(error, FieldError) or error.field == "request_id":  # that is a header
            return cls(str(error), status=_STATUSES.get(error.code, 500))
        param = params.get(error.field, error.field.rpartition(".")[2])
        if not isinstance(error, ContextLengthError):
            return cls(param + error.detail, param)
        # Agents shorten their history when they see this code, or these words.
        message = f"{param}{error.detail} (the model's maximum context length)"
        return cls(message, param, code="context_length_exceeded")

    def body(self) -> dict[str, Any]:
        """The error in OpenAI's format, which the admin routes use too."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        return {"error": dict(message=str(self), type=kind, param=self.param, code=self.code)}
