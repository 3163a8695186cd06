"""Turns the fields of a configuration class into a command's flags and help."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from functools import update_wrapper
from typing import Annotated, Any

from typer import Argument, Context, Option

from disagg.common.settings_base import Group, JsonObject, Settings, about, choices, flag


def declared(config: type[Settings]) -> list[Field[Any]]:
    """The settings of a class, in the order of their groups."""
    return sorted(fields(config), key=lambda field: list(Group).index(about(field).group))


def describe(field: Field[Any]) -> tuple[str, str, str]:
    """A setting's metavar, help and default, as `--help` and the docs show them."""
    info, allowed = about(field), ", ".join(map(str, choices(field.type)))
    is_number = "int" in str(field.type) or type(field.default) is int
    metavar = info.metavar or ("JSON" if field.type is JsonObject else "N" if is_number else "TEXT")
    text = info.help + f" One of {allowed}." * bool(allowed) + " Repeatable." * _repeats(field)
    default = (
        "" if field.default is False or field.default in (MISSING, None, ()) else field.default
    )
    return "" if field.type is bool else metavar, text, info.shown_default or str(default)


def with_flags(settings: list[Field[Any]]) -> Callable[[Any], Any]:
    """Decorates a SettingsCommand that ends in `**flags`, which gets the settings that were given.
    Typer shows their help, and supplies MODEL and those from the environment."""

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        first = inspect.Parameter("context", own[0].kind, annotation=Context)
        parameters = [first, *own, *map(_parameter, settings)]

        def run(context: Context, **values: Any) -> None:
            command(**{name: x for name, x in values.items() if x is not None} | context.obj)

        wrapper: Any = update_wrapper(run, command)
        wrapper.__signature__ = inspect.Signature(parameters)
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


def print_note(line: str) -> None:
    print(f"note: {line}", file=sys.stderr)


def _repeats(field: Field[Any]) -> bool:
    return field.default == () or (field.default_factory is dict and field.type is not JsonObject)


def _parameter(field: Field[Any]) -> inspect.Parameter:
    metavar, text, default = describe(field)
    kind: Any = bool if field.type is bool else list[str] if _repeats(field) else str
    option = Option(
        flag(field.name),
        help=f"{text} Default: {default}." if default else text,
        metavar=metavar,
        envvar=about(field).envvar,
        rich_help_panel=about(field).group.value,
    )
    annotation = Annotated[kind | None, Argument(help=text) if field.name == "model" else option]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, keyword, default=None, annotation=annotation)
