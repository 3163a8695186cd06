"""Reads a YAML file of settings. Each value is read as the type that its key declares, not as the
type that YAML would guess: `1.10` is a fine model name, and `0100` is a hundred."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_origin

import yaml

from disagg.common.errors import ConfigError

_UNSET = ("", "~", "null", "Null", "NULL")
_TRUTHS = dict(true=True, yes=True, on=True, false=False, no=False, off=False)


def read_settings(file: Path, types: Mapping[str, Any]) -> dict[str, Any]:
    """Errors give a line's number and never its text, which may hold a key."""
    document = _parse(file)
    if document is None or _plain(document) is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise ConfigError(f"{file} must hold `key: value` lines")
    values: dict[str, Any] = {}
    for key, node in document.value:
        where = f"{file}, line {key.start_mark.line + 1}"
        name = str(_plain(key)).strip().lstrip("-").replace("-", "_").lower()
        if name not in types:
            nearest = difflib.get_close_matches(name, types, n=1, cutoff=0)[0]
            raise ConfigError(f"{where}: unknown key {key.value!r}; did you mean {nearest!r}?")
        if name in values:
            raise ConfigError(f"{where}: {name} is given twice")
        values[name] = _as_declared(_plain(node), types[name])
    return {name: value for name, value in values.items() if value is not None}


def _parse(file: Path) -> yaml.Node | None:
    try:
        return yaml.compose(content := file.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in problem:
            problem = "it has a tab where YAML needs spaces"
        elif "\u00a0".encode() in content:
            problem += "; the file has no-break spaces, which YAML does not take for spaces"
        raise ConfigError(f"{file}{line} is not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{file} is not UTF-8 text ({error.reason}, at byte {error.position}): save it as UTF-8"
        ) from None


def _plain(node: yaml.Node, depth: int = 0) -> Any:
    """Text, None, or lists and mappings of them."""
    if depth > 2:  # also ends an alias that holds itself
        raise ConfigError(f"line {node.start_mark.line + 1} is nested deeper than any setting")
    if isinstance(node, yaml.ScalarNode):
        return None if node.value in _UNSET and not node.style else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth + 1) for item in node.value]
    return {str(_plain(key, depth + 1)): _plain(item, depth + 1) for key, item in node.value}


def _as_declared(value: Any, declared: Any) -> Any:
    """What does not convert is left for the configuration's own check to name."""
    if get_origin(declared) is tuple and isinstance(value, str | list):
        return (value,) if isinstance(value, str) else tuple(value)
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if declared is bool:
        return _TRUTHS.get(word, value)
    if declared in (int, int | None):
        if re.fullmatch(r"[-+]?\d{1,30}(_\d{1,30}){0,9}", word):
            return int(word)
        if re.fullmatch(r"0x[0-9a-f]+", word):
            return int(word, 16)
    return value
