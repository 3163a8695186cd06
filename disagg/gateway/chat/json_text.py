"""Strict JSON parsing for text from clients and models."""

import json
import math
import re
from typing import Any

from disagg.gateway.process import before_long_text, yield_gil

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LONG = 1 << 20


def loads(text: str) -> Any:
    """Parses JSON. Raises ValueError also for what `json.loads` accepts but cannot be passed on:
    NaN, numbers that overflow, lone surrogates, and nesting deeper than the stack."""
    # The parser holds the GIL except where it calls Python, which a long list of numbers must.
    integer = (lambda digits: int(digits)) if len(text) > _LONG else None
    before_long_text(len(text))
    try:
        value = json.loads(
            text, parse_constant=_finite, parse_float=_finite, parse_int=integer, strict=False
        )
        yield_gil(len(text))
        if _SURROGATE.search(text) and _SURROGATE.search(text.replace("\\\\", "")):
            dumps(value).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except UnicodeError:
        raise ValueError("it has half of a surrogate pair") from None
    yield_gil(len(text))
    return value


def loads_object(text: str) -> dict[str, Any]:
    if not isinstance(value := loads(text), dict):
        raise ValueError("it is not an object")
    return value


def dumps(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
