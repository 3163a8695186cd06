"""Reads a YAML file of settings.

Values stay text until pydantic converts them to the declared type. YAML's own typing would turn
the model name `1.10` into a float, and `0100` into 64.
"""

import difflib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from disagg.common.errors import ConfigError

_NULLS = ("", "~", "null", "Null", "NULL")


def read_settings(file: Path | None, names: Collection[str]) -> dict[str, Any]:
    """The values that the file sets. Errors never quote a line, which may hold an API key."""
    if file is None or (document := _parse(file)) is None or _plain(document) is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise ConfigError(f"{file} must hold `key: value` lines")
    values: dict[str, Any] = {}
    for key, node in document.value:
        where = f"{file}, line {key.start_mark.line + 1}"
        name = str(_plain(key)).strip().lstrip("-").replace("-", "_").lower()
        if name not in names:
            nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
            raise ConfigError(f"{where}: unknown key {key.value!r}; did you mean {nearest!r}?")
        if name in values:
            raise ConfigError(f"{where}: {name} is given twice")
        values[name] = _plain(node)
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


def _plain(node: yaml.Node, depth: int = 0) -> Any:
    """A node as text, None, or lists and mappings of them."""
    if depth > 2:  # also stops a recursive alias
        raise ConfigError(f"line {node.start_mark.line + 1} is nested deeper than any setting")
    if isinstance(node, yaml.ScalarNode):
        return None if node.value in _NULLS and not node.style else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth + 1) for item in node.value]
    return {str(_plain(key, depth + 1)): _plain(item, depth + 1) for key, item in node.value}
