"""How a setting is declared and validated. The settings themselves are in settings.py."""

import dataclasses
import json
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.dataclasses import dataclass

from disagg.common.errors import ConfigError

# What a value must be, by the start of pydantic's error type.
_EXPECTED = {
    "int_": "a whole number",
    "float_": "a number",
    "bool_": "true or false",
    "string_": "text",
    "dict_": "a JSON object",
    "value_error": "valid JSON ({error})",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
}


# A flag gives it as JSON text, and a file as that or as a mapping.
JsonObject = Annotated[
    dict[str, Any], BeforeValidator(lambda v: json.loads(v) if isinstance(v, str) else v)
]


class Group(Enum):
    """The sections of `--help` and of docs/settings.md, in order."""

    MODEL = "Model"
    FLEET = "Fleet and scaling"
    PARALLELISM = "Parallelism"
    KV_CACHE = "KV cache and KV transfer"
    SCHEDULING = "Scheduling"
    KERNELS = "Kernels"
    LISTENERS = "Listeners"
    FAILOVER = "Failover"
    LOGGING = "Logging"
    SECURITY = "Authentication and TLS"


class About(NamedTuple):
    """What a setting declares besides its type, bounds and default."""

    group: Group
    help: str
    shown_default: str = ""  # for a default that is worked out at start-up
    metavar: str = ""
    envvar: str | None = None
    expected: str = ""  # completes "--flag must be ...", where the type cannot
    secret: bool = False  # the value stays out of messages and repr
    verify: bool = False  # `disagg verify` takes it too


def setting(default: Any, group: Group, help: str, **options: Any) -> Any:
    """Declares a field of a `Settings` class. `options` are the other fields of `About`."""
    about = About(group, help, **options)
    initial: Any = {"default_factory": dict} if default == {} else {"default": default}
    return dataclasses.field(**initial, repr=not about.secret, metadata={"about": about})


def about(field: dataclasses.Field[Any]) -> About:
    return field.metadata["about"]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choices(annotation: Any) -> list[Any]:
    """The values of a `Literal` type, optional or annotated; empty for any other type."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return choices(get_args(annotation)[0]) if get_args(annotation) else []


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Settings:
    """Base of the configuration classes. A bad value raises a ConfigError that names its flag."""

    @field_validator("*", mode="wrap")
    @classmethod
    def _name_the_flag(cls, value: Any, validate: Callable[[Any], Any], at: ValidationInfo) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        # As from an unset shell variable. `disagg verify --kernels` has no model.
        if at.field_name != "model" and any(type(x) is str and not x.strip() for x in items):
            raise ConfigError(f"{flag(str(at.field_name))} is empty: give a value, or leave it out")
        try:
            return validate(value)
        except ValidationError as errors:
            error, field = errors.errors()[0], cls.__dataclass_fields__[str(at.field_name)]
        expected = about(field).expected or next(
            (text for kind, text in _EXPECTED.items() if error["type"].startswith(kind)), "valid"
        ).format(**error.get("ctx", {}))
        if allowed := choices(field.type):
            expected = "one of " + ", ".join(map(str, allowed))
        given = "" if about(field).secret else f", not {value!r}"
        raise ConfigError(f"{flag(field.name)} must be {expected}{given}")
