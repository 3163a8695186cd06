"""Turns the value of a tagged argument into JSON, as it comes, by its label and its schema."""

from collections.abc import Callable
from dataclasses import dataclass, field

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.parameters import TYPES, kinds_of, type_of, types_of
from disagg.gateway.chat.grammars.schemas import Schema
from disagg.gateway.chat.parsing.json_reader import JsonStream

_STARTS = {"null": "null", "true": "boolean", "false": "boolean", '"': "string"}
_STARTS |= {"[": "array", "{": "object"} | dict.fromkeys("-0123456789", "number")
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_CONTAINERS = {"array", "object"}
_DECIDING_CHARACTERS = 16


@dataclass
class ValueTypes:
    """What a value may be. One that is not JSON of an allowed type is an unquoted string."""

    allowed: set[str] = field(default_factory=set)
    sure: set[str] = field(default_factory=set)  # what starts like one of these is JSON
    choices: set[str] = field(default_factory=set)  # unquoted strings, whatever they look like


def labelled_json(tool: Schema, key: str, strict: bool) -> ValueTypes:
    """For a value that the model says is JSON. It may be mistaken about a string."""
    types = types_of(tool, key)
    allowed = types if "string" in types else set(TYPES)
    return ValueTypes(allowed, allowed if strict else allowed & _CONTAINERS)


def unlabelled(tool: Schema, key: str, strict: bool) -> ValueTypes:
    """For a format that writes no types. A strict tool's grammar quotes a string that has a
    pattern or a length, and no other string is ever quoted."""
    if "string" not in (types := types_of(tool, key)):
        return ValueTypes(set(TYPES), _CONTAINERS)
    strings = [kind for kind in kinds_of(tool, key) if kind.type == "string"]
    choices = {choice for kind in strings for choice in kind.choices}
    if not strict or any(kind.is_any_string for kind in strings):
        return ValueTypes(types - {"string"}, choices=choices)
    return ValueTypes(types, set() if choices else types, choices)


class TaggedValue:
    """Streams a value once its start shows whether it is a string or JSON, and else holds it."""

    def __init__(self, types: ValueTypes, emit: Callable[[str], object], python: bool) -> None:
        self._spellings = _PYTHON if python else {}
        self._starts = _STARTS | {word: _STARTS[own] for word, own in self._spellings.items()}
        self._types, self._emit = types, emit
        self._held, self._start, self._is_raw = list[str](), "", False
        self.json: JsonStream | None = None

    def add(self, text: str) -> None:
        if self.json:
            self.json.add(text)
        elif self._is_raw:
            self._emit(json_text.dumps(text)[1:-1])
        else:
            self._held.append(text)
            if len(self._start) < _DECIDING_CHARACTERS:
                self._start = (self._start + text)[:_DECIDING_CHARACTERS]
                self._decide()

    def close(self) -> bool:
        """Ends the value. Returns whether it is well formed."""
        if self._is_raw:
            self._emit('"')
            return True
        text = "".join(self.json.inside if self.json else self._held)
        try:
            value = json_text.loads(self._spellings.get(text, text))
            is_json = type_of(value) in self._types.allowed and text not in self._types.choices
        except ValueError:
            is_json = False
        if self.json:
            return is_json and not self.json.rest
        self._emit(json_text.dumps(value if is_json else text))
        return True

    def _decide(self) -> None:
        start = self._start.lstrip(" \t\r\n")
        types = {type for word, type in self._starts.items() if word.startswith(start[: len(word)])}
        if not types & self._types.allowed:
            self._is_raw = True
            self._emit('"')
        elif start and types <= self._types.sure & {"string", *_CONTAINERS}:
            self.json = JsonStream(self._emit)
        else:
            return
        self.add("".join(self._held))
