"""Errors in the shape that OpenAI's clients read."""

import re
from typing import Any

import grpc

from disagg.common.rpc import CallError
from disagg.gateway.chat.prompt import PastTheContext

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
# The core names the proto's fields.
_FIELD = re.compile(
    r"(?:(?:sampling|stopping|chat)\.(\w+)|chat|text|prompt\w*|json_schema|logprobs|cache_salt)\b"
)
_RENAMED = dict(
    chat="messages", text="prompt", json_schema="response_format", prompt_logprobs="logprobs",
    template_kwargs="chat_template_kwargs",
)  # fmt: skip
_RENAMED_IN_A_CHAT = _RENAMED | dict(prompt="messages", logprobs="top_logprobs")


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code or _CODES.get(status)

    @classmethod
    def of(cls, error: CallError, is_chat: bool = False) -> "ApiError":
        message, status = str(error), _STATUSES.get(error.code, 500)
        if status != 400 or not (field := _FIELD.match(message)):
            return cls(message, status=status)
        name = field[1] or field[0]
        param = (_RENAMED_IN_A_CHAT if is_chat else _RENAMED).get(name, name)
        message = param + message[field.end() :]
        if not isinstance(error, PastTheContext):
            return cls(message, param)
        # Agents shorten their history when they see this code, or these words.
        message += " (the model's maximum context length)"
        return cls(message, param, code="context_length_exceeded")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        return {"error": dict(message=str(self), type=kind, param=self.param, code=self.code)}
