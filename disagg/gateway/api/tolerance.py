"""What requests may hold beyond what is implemented: ignored and logged once, or refused."""

import functools
import logging
from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from disagg.common.logs import fields
from disagg.gateway.api.body import UNSUPPORTED, Body

log = logging.getLogger(__name__)

MAX_LOGGED = 1024  # the names come from clients, so both their number and length are bounded
_NAME_LENGTH = 80
_logged: set[tuple[str, str]] = set()


def log_ignored(kind: str, name: str) -> None:
    """Logs that a field, tool or item is ignored, the first time that this process sees it."""
    if (entry := (kind, name[:_NAME_LENGTH])) not in _logged and len(_logged) < MAX_LOGGED:
        _logged.add(entry)
        log.warning("part of a request is ignored", extra=fields(kind=kind, name=entry[1]))


class Tolerant(Body):
    """A JSON object whose unknown fields are ignored, and logged once."""

    @model_validator(mode="before")
    @classmethod
    def _log_unknown_fields(cls, value: Any) -> Any:
        known = _field_names(cls)
        for name in islice(value, MAX_LOGGED) if isinstance(value, dict) else ():
            if name not in known and value[name] is not None:
                log_ignored("field", f"{cls.__name__}.{name:.{_NAME_LENGTH}}")
        return value


@functools.cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


class Ignored(Body):
    """A tool or an item of a type that is not implemented. It is left out of the prompt."""

    type: str


def by_type(
    models: Mapping[str, type[BaseModel]], other: type[BaseModel], absent: str = ""
) -> PlainValidator:
    """Validates an object as the model that its `type` names, or else as `other`. Unlike
    pydantic's tagged unions, this keeps the tag out of an error's path."""

    def validate(value: Any) -> BaseModel:
        kind = (value.get("type") or absent) if isinstance(value, dict) else ""
        return (models.get(kind, other) if isinstance(kind, str) else other).model_validate(value)

    return PlainValidator(validate)


def refused(advice: str = "") -> AfterValidator:
    """Refuses a field by name, unless it is empty, zero or false."""

    def check(value: Any) -> None:
        if value:
            raise PydanticCustomError(UNSUPPORTED, "is not supported" + (advice and f": {advice}"))

    return AfterValidator(check)


Unsupported = Annotated[Any, refused()]
