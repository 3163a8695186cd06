"""Errors for invalid requests. Each carries the GenerateRequest field at fault."""

import grpc

from disagg.common.rpc import CallError


class FieldError(CallError):
    """An invalid field. `detail` continues the message after the field's name."""

    def __init__(self, field: str, detail: str) -> None:
        self.field, self.detail = field, detail if detail.startswith((":", "[")) else f" {detail}"
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, field + self.detail)


class ContextLengthError(FieldError):
    """The prompt, or the prompt plus max_tokens, exceeds max_model_len."""
