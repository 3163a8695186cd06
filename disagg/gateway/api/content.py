"""Message content in every chat API: a string, or parts of which the model reads only the text."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from disagg.gateway.api.body import UNSUPPORTED, Items
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.tolerance import Tolerant

_TEXT_TYPES = "text", "input_text", "output_text", "reasoning_text", "summary_text"
_MEDIA = "image", "audio", "video", "file", "document"


class Part(Tolerant):
    """A content part. One that holds no text is an attachment."""

    type: str
    text: str | None = Field(None, validate_default=True)
    refusal: str | None = None

    @field_validator("text")
    @classmethod
    def _required_by_type(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is None and info.data.get("type") in _TEXT_TYPES:
            raise ValueError("is required")
        return text

    def as_text(self) -> str | None:
        return self.refusal if self.type == "refusal" else self.text

    def kind(self) -> str:
        return next((kind for kind in _MEDIA if kind in self.type), "attachment")


def _string_as_part(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("must be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


STRING_OR_PARTS = BeforeValidator(_string_as_part)
Content = Annotated[Items[Part], STRING_OR_PARTS]


def text_of(parts: Iterable[Part]) -> str:
    """Joins parts with newlines, as vLLM does. An attachment becomes a note to the model."""
    return "\n".join(
        f"[{part.kind()} omitted: you can read only text]" if text is None else text
        for part in parts
        if (text := part.as_text()) != ""
    )


def refuse_attachments(messages: Sequence[Any], path: str) -> None:
    """Refuses an attachment in the newest user message: the reply would be about something that
    the model never saw. A user message has a `role`, and its parts in `content`."""
    users = (
        n for n in reversed(range(len(messages))) if getattr(messages[n], "role", "") == "user"
    )
    newest = next(users, None)
    for n, part in enumerate(() if newest is None else messages[newest].content):
        if part.as_text() is None:
            param = f"{path}[{newest}].content[{n}].type"
            message = f"{param} is {part.type:.40}, and the newest user message must be only text"
            raise ApiError(message, param, code=UNSUPPORTED)
