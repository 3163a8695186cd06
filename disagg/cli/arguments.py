"""Reads a command line's settings, in each form that `vllm serve` takes. Typer reads the rest."""

import difflib
import json
import re
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from disagg.common.errors import ConfigError
from disagg.common.settings import ServeConfig, SidecarConfig
from disagg.common.settings_base import flag
from disagg.common.settings_file import json_or_text
from disagg.common.spellings import Fields, Takes, accepted_names
from disagg.common.vllm_flags import SHORT

_SETTINGS = ServeConfig.__dataclass_fields__ | SidecarConfig.__dataclass_fields__


class SettingsCommand(TyperCommand):
    """A command with flags. It leaves them in `context.obj`, by the names that they were given."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        fields = {p.name: _SETTINGS[p.name] for p in self.params if p.name in _SETTINGS}
        own = {
            spelling: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(context)
            if parameter.name not in fields
            for spelling in parameter.opts
        }
        try:
            context.obj, rest = _Reader(fields, own).read(args)
        except ConfigError as error:
            context.fail(str(error))
        return super().parse_args(context, rest)


class _Reader:
    """`own` has the command's other options, and whether each takes a value."""

    def __init__(self, fields: Fields, own: dict[str, bool]) -> None:
        self._names, self._own, self._takes_model = accepted_names(fields), own, "model" in fields
        self._flags: dict[str, Any] = {}
        self._options, self._arguments = list[str](), list[str]()
        self._last_list = ""  # the latest flag that got a further word, which may be MODEL

    def read(self, args: list[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the settings, and the words that are left for Typer."""
        words = deque(args)
        while words and (word := words.popleft()) != "--":
            if _is_flag(word):
                self._read_flag(re.sub(r"^-O(?=\d)", "-O=", word), words)
            else:
                self._arguments.append(word)
        arguments = [*self._arguments, *words]
        if arguments and "model" in self._flags:
            raise ConfigError("give the model once, as MODEL or as --model")
        if self._takes_model and self._last_list and not (arguments or "model" in self._flags):
            arguments = [self._model_after_list()]
        return self._flags, [*self._options, "--", *arguments]

    def _model_after_list(self) -> str:
        """In `--api-key KEY MODEL` the last word is no key. But no key may be taken for a model,
        whose name goes to the hub, and a --config file may name the model itself."""
        word = self._flags[self._last_list].pop()
        has_file = any(option.startswith("--config") for option in self._options)
        if (has_file or self._last_list == "api_key") and not ("/" in word or Path(word).is_dir()):
            raise ConfigError(
                f"the last word after {flag(self._last_list)} may be MODEL or a value: put MODEL "
                "first, or repeat the flag for each value"
            )
        return word

    def _read_flag(self, word: str, words: deque[str]) -> None:
        head, equals, value = word.partition("=")
        spelt, *keys = head.split(".")
        spelling = SHORT.get(spelt, spelt).replace("_", "-")
        name = spelling.removeprefix("--").replace("-", "_")
        if spelling in self._own and not keys:
            following = [words.popleft()] if self._own[spelling] and words and not equals else []
            self._options += [spelling + equals + value, *following]
            return
        if (takes := self._names.get(name)) is None:
            raise ConfigError(_unknown(spelt, spelling, [*self._own, *map(flag, self._names)]))
        if not equals and (keys or takes is not Takes.NOTHING):
            if not words or words[0].startswith("--"):
                raise ConfigError(f"{head} needs a value")
            value = words.popleft()
        earlier = self._flags.pop(name, None)
        if keys and takes is Takes.VALUE and name != "kernel":
            self._flags[name] = _with_key(spelling, earlier, keys, value)
        elif keys:
            raise ConfigError(f"{spelling} takes no keys")
        elif takes is Takes.VALUES or name == "kernel":
            values = self._flags[name] = earlier or []
            values.append(value)
            while takes is Takes.VALUES and not equals and words and not _is_flag(words[0]):
                values.append(words.popleft())
                self._last_list = name
        else:
            self._flags[name] = value if equals or takes is Takes.VALUE else True


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _with_key(spelling: str, earlier: Any, keys: list[str], value: str) -> dict[str, Any]:
    """`--flag.a.b value` sets one key of the flag's JSON object."""
    try:
        document = inner = json.loads(earlier) if isinstance(earlier, str) else earlier or {}
        for key in keys[:-1]:
            inner = inner.setdefault(key, {})
        inner[keys[-1]] = json_or_text(value)
    except (ValueError, TypeError, AttributeError):
        raise ConfigError(f"{spelling}.{'.'.join(keys)} is not a key of a JSON object") from None
    return document


def _unknown(spelt: str, spelling: str, known: Collection[str]) -> str:
    if nearest := difflib.get_close_matches(spelling, known, n=1, cutoff=0.85):
        return f"no such flag: {spelt}. Did you mean {nearest[0]}?"
    return f"no such flag: {spelt}. See --help, and docs/vllm.md for the flags of vLLM."
