"""Reads a YAML file of settings.

Values stay text until pydantic converts them to the declared type. YAML's own typing would turn
the model name `1.10` into a float, and `0100` into 64.
"""

import difflib
import json
from pathlib import Path
from typing import Any

import yaml

from disagg.common.errors import ConfigError
from disagg.common.settings_base import Group, JsonObject, about
from disagg.common.spellings import Fields, accepted_names

_NULLS = ("", "~", "null", "Null", "NULL")
_MOST_NESTED = 6


def read_settings(file: Path | None, fields: Fields) -> dict[str, Any]:
    """The values that the file sets. Errors never quote a line, which may hold an API key."""
    if file is None or (document := _parse(file)) is None or _plain(document) is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise ConfigError(f"{file} must hold `key: value` lines")
    names, values = accepted_names(fields), dict[str, Any]()
    for key, node in document.value:
        where = f"{file}, line {key.start_mark.line + 1}"
        name = str(_plain(key)).strip().lstrip("-").replace("-", "_").lower()
        if name not in names:
            nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
            raise ConfigError(f"{where}: unknown key {key.value!r}; did you mean {nearest!r}?")
        if name in values:
            raise ConfigError(f"{where}: {name} is given twice")
        if name in fields and about(fields[name]).group is Group.SECURITY and node.value == "":
            raise ConfigError(f"{where}: {name} is empty: give a value, or leave it out")
        values[name] = _plain(node, as_json=name in fields and fields[name].type is JsonObject)
    return {name: value for name, value in values.items() if value is not None}


def _parse(file: Path) -> yaml.Node | None:
    try:
        return yaml.compose(file.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{file}{line} is not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{file}, byte {error.position}: {error.reason}; save it as UTF-8"
        ) from None


def _plain(node: yaml.Node, depth: int = 0, as_json: bool = False) -> Any:
    """A node as text, None, or lists and mappings of them. A JSON object declares no types, so
    there an unquoted number or boolean is one."""
    if depth > _MOST_NESTED:  # also stops a recursive alias
        raise ConfigError(f"line {node.start_mark.line + 1} is nested deeper than any setting")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth + 1, as_json) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {str(_plain(k, depth + 1)): _plain(v, depth + 1, as_json) for k, v in node.value}
    if isinstance(node, yaml.ScalarNode) and node.style:  # quoted
        return node.value
    return None if node.value in _NULLS else json_or_text(node.value) if as_json else node.value


def json_or_text(text: str) -> Any:
    """The value that unquoted text stands for in a JSON object."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text
