"""Translates vLLM's names and values into settings, for flags, YAML keys and `disagg.LLM` alike."""

import re
from collections.abc import Callable, Mapping
from dataclasses import Field
from enum import Enum, auto
from typing import Any

from pydantic import TypeAdapter

from disagg.common.errors import ConfigError
from disagg.common.settings_base import JsonObject, choices, flag
from disagg.common.vllm_flags import IGNORED, REFUSED, RENAMED, Rule

Fields = Mapping[str, Field[Any]]
Note = Callable[[str], object]


def silent(line: str) -> None:
    pass


class Takes(Enum):
    """What follows a flag on a command line."""

    NOTHING = auto()
    VALUE = auto()
    VALUES = auto()


def parse_usage(usage: str) -> dict[str, Takes]:
    """The names in a row of vllm_flags.py."""
    takes = {"": Takes.NOTHING, " X": Takes.VALUE, " X...": Takes.VALUES}
    found = re.findall(r"--([\w-]+)( X(?:\.\.\.)?)?", usage)
    return {name.replace("-", "_"): takes[value] for name, value in found}


def _by_name(rules: list[Rule]) -> dict[str, Rule]:
    return {name: rule for rule in rules for name in parse_usage(rule.flags)}


_SETTING_OF = {name: new for usage, new in RENAMED.items() for name in parse_usage(usage)}
_IGNORED, _REFUSED = _by_name(IGNORED), _by_name(REFUSED)
_TAKES = parse_usage(" ".join([*RENAMED, *(rule.flags for rule in IGNORED + REFUSED)]))
_SYNONYMS = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
}
_STORED_FORMATS = "compressed-tensors", "modelopt", "modelopt_fp4", "mxfp4"


def accepted_names(fields: Fields) -> dict[str, Takes]:
    """Every name that a class with these fields takes: its own, vLLM's, and each switch's `no_`."""
    names = {
        name: takes for name, takes in _TAKES.items() if _SETTING_OF.get(name, "model") in fields
    }
    for name, field in fields.items():
        several = Takes.VALUES if field.default == () else Takes.VALUE
        names[name] = Takes.NOTHING if field.type is bool else several
    switches = [name for name, takes in names.items() if takes is Takes.NOTHING]
    return names | {f"no_{name}": Takes.NOTHING for name in switches if not name.startswith("no_")}


def translate(given: Mapping[str, Any], fields: Fields, note: Note) -> dict[str, tuple[str, Any]]:
    """Each setting that is given, with the name that it was given under and its value. `note` gets
    a line for whatever has no effect, or another than in vLLM."""
    settings: dict[str, tuple[str, Any]] = {}
    for name, (spelt, value) in _without_negations(given, fields).items():
        if name not in fields and (rule := _IGNORED.get(name) or _REFUSED.get(name)):
            _ignore_or_refuse(name, spelt, value, rule, note)
            continue
        setting = name if name in fields else _SETTING_OF[name]
        value = _convert(name, value, fields[setting], note)
        if setting in settings and str(settings[setting][1]) != str(value):
            raise ConfigError(f"{flag(settings[setting][0])} and {flag(spelt)} disagree: give one")
        settings[setting] = spelt, value
    return settings


def _without_negations(given: Mapping[str, Any], fields: Fields) -> dict[str, tuple[str, Any]]:
    """Turns `no_x` into a false `x`. Of the two, the later counts."""
    accepted, values = accepted_names(fields), {}
    for spelt, value in given.items():
        name = spelt if spelt in fields or spelt in _TAKES else spelt.removeprefix("no_")
        if accepted[spelt] is Takes.NOTHING:
            value = _parse(bool, spelt, value, "true or false") == (name == spelt)
        values[name] = spelt, value
    return values


def _ignore_or_refuse(name: str, spelt: str, value: Any, rule: Rule, note: Note) -> None:
    if name in _IGNORED:
        note(f"{flag(spelt)} has no effect: {rule.text}")
    elif value is False or str(value) in rule.harmless:
        note(f"{flag(spelt)} has no effect: it asks for what happens anyway")
    else:
        raise ConfigError(f"{flag(spelt)} is not supported: {rule.text}")


def _convert(name: str, value: Any, field: Field[Any], note: Note) -> Any:
    if name in ("enable_prefix_caching", "enable_log_requests"):
        return not value
    if name == "speculative_config":
        return _draft_tokens(_parse(JsonObject, name, value, "a JSON object"), note)
    if name == "block_size" and str(value).isdecimal() and int(value):
        sizes = choices(field.type)
        if (nearest := min(sizes, key=lambda size: abs(size - int(value)))) != int(value):
            note(f"--block-size {value} is taken as {nearest}, the nearest --page-size")
        return nearest
    if name == "quantization" and value in _STORED_FORMATS:
        note(f"--quantization {value} has no effect: weights keep the checkpoint's format")
        return None
    if name == "kv_cache_dtype" and value in ("bfloat16", "float16"):
        note(f"--kv-cache-dtype {value} is taken as auto, which follows --dtype")
        return "auto"
    return _SYNONYMS.get(name, {}).get(value, value) if isinstance(value, str) else value


def _draft_tokens(config: dict[str, Any], note: Note) -> Any:
    method = str(config.get("method") or ("draft_model" if config.get("model") else "mtp"))
    if method not in ("mtp", "ngram") and not method.endswith("_mtp"):
        raise ConfigError(
            f"--speculative-config: method {method} is not supported; draft tokens come from the "
            "checkpoint's MTP layer or from n-grams, so give mtp or ngram"
        )
    if method == "ngram":
        note("--speculative-config: n-grams are used only if the checkpoint has no MTP layer")
    if others := [key for key in config if key not in ("method", "num_speculative_tokens")]:
        note(f"--speculative-config: {', '.join(others)} has no effect")
    return config.get("num_speculative_tokens", 1)


def _parse(kind: Any, name: str, value: Any, expected: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValueError:
        raise ConfigError(f"{flag(name)} must be {expected}, not {value!r}") from None
