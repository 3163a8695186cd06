"""Parses JSON request bodies into pydantic models. An error names its field by path."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from disagg.gateway.api.errors import ApiError
from disagg.gateway.chat import json_text
from disagg.gateway.process import before_long_text

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

UINT32 = (1 << 32) - 1
UNSUPPORTED = "unsupported_parameter"
MAX_ITEMS = 65536


def at_most(limit: int) -> BeforeValidator:
    """Refuses a longer list before any of its items is converted."""

    def check(items: Any) -> Any:
        if isinstance(items, list) and len(items) > limit:
            raise ValueError(f"has {len(items)} items; the limit is {limit}")
        return items

    return BeforeValidator(check)


# Stops at the first bad item, so that a long list cannot cost an error for each.
Items = Annotated[list[T], Field(fail_fast=True), at_most(MAX_ITEMS)]
Int = Annotated[int, BeforeValidator(lambda x: int(x) if type(x) is float and x % 1 == 0 else x)]
Count = Annotated[Int, Field(ge=0, le=UINT32)]
Float32 = Annotated[float, Field(ge=-1e38, le=1e38)]

_MESSAGES = dict.fromkeys(("model_type", "dict_type"), "must be a JSON object") | dict(
    missing="is required", string_too_short="is empty", extra_forbidden="is not supported"
)


class Body(BaseModel, strict=True):
    """A JSON object in a request. Types are not coerced, and null means absent."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        is_object = isinstance(value, dict)
        return {name: x for name, x in value.items() if x is not None} if is_object else value


def parse_body(model: type[Model], source: bytes, context: Any = None) -> Model:
    """Validates a body, or raises ApiError for its first fault. Safe to call in any thread."""
    before_long_text(len(source))
    try:
        return model.model_validate(json_text.loads(source.decode("utf-8-sig")), context=context)
    except ValidationError as errors:
        error = errors.errors(include_url=False, include_input=False)[0]
    except ValueError as cause:
        raise ApiError(f"the body is not valid JSON: {cause}") from None
    path = "".join(f"[{at}]" if isinstance(at, int) else f".{at:.80}" for at in error["loc"])[1:]
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "must", 1)
    message = f"{path or 'the body'} {_MESSAGES.get(error['type'], message)}"
    code = UNSUPPORTED if error["type"] in (UNSUPPORTED, "extra_forbidden") else None
    # A bad string or number in a list is a fault of the list.
    in_list = path.endswith("]") and error["type"] != "model_type"
    raise ApiError(message, path.rpartition("[")[0] if in_list else path or None, code=code)
