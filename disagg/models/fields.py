"""Typed access to config.json, with errors that name the key."""

from collections.abc import Mapping
from math import inf
from typing import Any

from disagg.common.errors import ModelError

Aliases = Mapping[str, str | tuple[str, ...]]


class Fields:
    """One object of config.json. `aliases` maps a key to a family's own spellings, which win."""

    def __init__(
        self,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        aliases: Aliases | None = None,
        prefix: str = "",
    ) -> None:
        self._values, self._defaults = values, defaults or {}
        self._aliases = {k: (v,) if isinstance(v, str) else v for k, v in (aliases or {}).items()}
        self._prefix = prefix
        self._asked: set[str] = set()
        self._sections: dict[str, Fields] = {}

    def get(self, key: str, default: Any = None) -> Any:
        self._asked |= {key, *self._aliases.get(key, ())}
        return self._values.get(self._spelling(key), self._defaults.get(key, default))

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._required(key, default)
        if type(value) is not int or value < least:
            raise self.error(key, f"must be a whole number of at least {least}")
        return value

    def number(self, key: str, default: float | None = None, *, above: float = -inf) -> float:
        value = self._required(key, default)
        if type(value) not in (int, float):
            raise self.error(key, "must be a number")
        if not value > above:
            raise self.error(key, f"must be more than {above:g}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool | None):
            raise self.error(key, "must be true or false")
        return bool(value)

    def per_layer(self, key: str, meanings: Mapping[str, bool]) -> list[bool] | None:
        """A list with a word for each layer, or None if the key is not there."""
        words, layers = self.get(key), self.count("num_hidden_layers")
        if words is None:
            return None
        if not isinstance(words, list | str) or len(words) < layers:
            raise self.error(key, f"must have an entry for each of {layers} layers")
        for word in words:
            if not isinstance(word, str) or word not in meanings:
                raise ModelError(f"config.json: {word!r} in {key} is not implemented")
        return [meanings[word] for word in words[:layers]]

    def section(self, key: str) -> "Fields":
        values = self.get(key) or {}
        if not isinstance(values, dict):
            raise self.error(key, "must be an object")
        return self._sections.setdefault(key, Fields(values, prefix=f"{self._prefix}{key}."))

    def only(self, key: str, *implemented: Any) -> None:
        """Refuse any other value of a key that would change the mathematics."""
        if self.get(key) is not None and self.get(key) not in implemented:
            raise self.error(key, "is not implemented")

    def refuse_unread(self) -> None:
        """Refuses any key that was not read, for a section in which all change the model."""
        for key in self.unread():
            self.only(key, False)

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._asked]

    def read(self) -> dict[str, Any]:
        """The keys that shaped the model."""
        return {key: value for key, value in self._values.items() if key in self._asked}

    def error(self, key: str, complaint: str) -> ModelError:
        value = repr(self.get(key))
        shown = value if len(value) < 80 else value[:77] + "..."
        return ModelError(f"config.json: {self._prefix}{self._spelling(key)} = {shown} {complaint}")

    def _spelling(self, key: str) -> str:
        return next((name for name in self._aliases.get(key, ()) if name in self._values), key)

    def _required(self, key: str, default: Any) -> Any:
        value = default if self.get(key) is None else self.get(key)
        if value is None:
            name = self._aliases.get(key, (key,))[0]
            raise ModelError(f"config.json: {self._prefix}{name} is missing")
        return value
