"""Sampling parameters' ranges, and their defaults from generation_config.json and the settings."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from disagg.common import hub
from disagg.common.errors import ConfigError, ModelError
from disagg.gateway.errors import FieldError
from disagg.v1.inference_pb2 import Sampling

FILE, MAX_NEW_TOKENS = "generation_config.json", "max_new_tokens"
NEUTRAL: dict[str, Any] = dict(
    temperature=1.0,
    top_p=1.0,
    top_k=0,
    min_p=0.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
)
_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda x: x >= 0, "at least 0"),
    "top_p": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (lambda x: 0 <= x <= 1, "between 0 and 1"),
    "repetition_penalty": (lambda x: x > 0, "above 0"),
    "presence_penalty": (lambda x: -2 <= x <= 2, "between -2 and 2"),
    "frequency_penalty": (lambda x: -2 <= x <= 2, "between -2 and 2"),
}


def check_ranges(sampling: Sampling) -> None:
    for name, (allowed, limit) in _RANGES.items():
        value = getattr(sampling, name)
        if not (math.isfinite(value) and allowed(value)):
            raise FieldError(f"sampling.{name}", f"is {value:g}; it must be finite and {limit}")


def read_defaults(folder: Path, overrides: Mapping[str, Any]) -> Sampling:
    generation = hub.read_json(folder / FILE, optional=True)
    try:
        return _sampling({**generation, **overrides})
    except (TypeError, ValueError) as error:
        raise ModelError(f"{FILE} has a bad sampling value: {error}") from None


def generation_overrides(source: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The checked values that --generation-config and --override-generation-config lay over the
    checkpoint's."""
    known = *NEUTRAL, MAX_NEW_TOKENS
    if unknown := [key for key in overrides if key not in known]:
        raise ConfigError(
            f"--override-generation-config takes {', '.join(known)}, not {unknown[0]}"
        )
    values = {} if source == "auto" else dict(NEUTRAL)
    if source not in ("auto", "vllm"):
        document = hub.read_json(Path(source).expanduser() / FILE)
        values |= {key: document[key] for key in known if key in document}
    values |= overrides
    for key, value in values.items():
        try:
            check_ranges(_sampling({key: value}))
            if (
                key == MAX_NEW_TOKENS
                and value is not None
                and (type(value) is not int or value < 1)
            ):
                raise ValueError
        except (TypeError, ValueError, FieldError):
            flag = "--override-generation-config" if key in overrides else "--generation-config"
            limit = _RANGES[key][1] if key in _RANGES else "a positive whole number"
            raise ConfigError(f"{flag}: {key} must be {limit}, not {value!r}") from None
    return values


def _sampling(values: Mapping[str, Any]) -> Sampling:
    given = {key: values[key] for key in NEUTRAL if values.get(key) is not None}
    if given.get("top_k") == -1:  # some publishers' way to say "all"
        del given["top_k"]
    return Sampling(**NEUTRAL | given)
