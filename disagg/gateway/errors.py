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


def loggable_cause(error: CallError) -> str:
    """An error's message, without what a chat template or the grammar engine said after a colon:
    that may quote a prompt or a reply."""
    if not isinstance(error, FieldError):
        return str(error).partition(": ")[0]
    quoted = error.__context__ if error.detail.startswith(":") else None
    return f"{error.field}: {type(quoted).__name__}" if quoted else str(error)
