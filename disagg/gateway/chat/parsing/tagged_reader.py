"""Reads tool-call arguments that each have a tag, and passes them on as JSON as they come.

These formats write strings unquoted and escape nothing, so a value can hold the format's own tags.
A closing tag ends a value only if the rest of a call follows it, and no tag in the value pairs with
it. If that leaves doubt, the text from there is held back: a closing tag that nothing else explains
shows it to be part of the value, and the end of the reply shows that it was not.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.base import SPACE
from disagg.gateway.chat.formats.tagged_calls import TaggedCalls
from disagg.gateway.chat.grammars.schemas import Schema
from disagg.gateway.chat.parsing.events import OpenCall
from disagg.gateway.chat.parsing.json_reader import JsonReader
from disagg.gateway.chat.parsing.scanner import END, CutShortError, Reading, Scanner
from disagg.gateway.chat.parsing.tagged_value import (
    TaggedValue,
    ValueTypes,
    labelled_json,
    unlabelled,
)


class TaggedReader:
    """Reads the rest of a call, after its head.

    If `structured`, a grammar has made the call well formed. It holds `strict` tools to all of
    their schemas."""

    def __init__(
        self,
        fmt: TaggedCalls,
        scanner: Scanner,
        tools: Mapping[str, Schema],
        structured: bool,
        strict: Collection[str],
    ) -> None:
        self._fmt, self._scanner, self._tools = fmt, scanner, tools
        self._structured, self._strict = structured, strict
        self._patterns, self._json = _Patterns.of(fmt), JsonReader(fmt, scanner)
        self._open: _ValueReader | None = None

    @property
    def in_value(self) -> bool:
        return bool(self._open and not self._open.doubt) or self._json.in_value

    def read(self, call: OpenCall) -> Reading[bool]:
        """Returns whether the call is well formed."""
        scanner, patterns, tool = self._scanner, self._patterns, self._tools.get(call.name, {})
        if (yield from scanner.match(SPACE + r"\{", peek=True)):  # models sometimes write JSON
            return (yield from self._json.read(call))
        declared = tool.get("properties")
        keys, missing = set[str](), set(declared if isinstance(declared, dict) else ())
        valid = True
        while not (yield from scanner.match(patterns.call_close)):
            if (yield from scanner.match(SPACE + END, peek=True)):
                return valid and bool(keys)
            # Stray text is read like a value, so that no call is found inside it.
            start, tag = scanner.position, (yield from scanner.match(patterns.value_open))
            key = self._fmt.read_key(tag[1]) if tag else ""
            call.add(f"{', ' if keys else ''}{json_text.dumps(key)}: ")
            valid &= bool(tag) and key not in keys
            keys.add(key)
            missing.discard(key)
            types = self._types(call.name, key, tag[2]) if tag else ValueTypes()
            value = TaggedValue(types, call.add, self._fmt.python_literals)
            self._open = _ValueReader(self._fmt, scanner, patterns, value, missing)
            closed = yield from self._open.read(self._structured)
            self._open = None
            if not closed or scanner.position == start:  # or it would read the same for ever
                return False
            valid &= value.close()
        return valid

    def _types(self, name: str, key: str, label: str) -> ValueTypes:
        if label == self._fmt.raw_label:
            return ValueTypes()
        rule = labelled_json if self._fmt.raw_label else unlabelled
        return rule(self._tools.get(name, {}), key, name in self._strict)


class _Patterns(NamedTuple):
    value_open: str
    call_open: str
    call_close: str
    reply_end: str

    @classmethod
    def of(cls, fmt: TaggedCalls) -> "_Patterns":
        closings = (re.escape(marker) for marker in (fmt.section_close, *fmt.wrappers) if marker)
        return cls(
            SPACE + fmt.value_pattern,
            SPACE + re.escape(fmt.call_open) + fmt.head_pattern,
            SPACE + (fmt.close_pattern or re.escape(fmt.call_close)),
            "(?:" + "|".join([r"\s", *closings]) + "){0,64}+" + END,
        )


class _Doubt(NamedTuple):
    """A place where the value may have ended."""

    value_end: int
    resume: int  # where the rest of the call starts
    well_formed: bool = False  # if so, it is believed even when the reply is cut short


class _ValueReader:
    """Finds the end of one value. `missing` has the parameters that the call still lacks."""

    def __init__(
        self,
        fmt: TaggedCalls,
        scanner: Scanner,
        patterns: _Patterns,
        value: TaggedValue,
        missing: set[str],
    ) -> None:
        self._fmt, self._scanner, self._patterns = fmt, scanner, patterns
        self._value, self._missing, self._shown = value, missing, scanner.position
        self._nested = list[bool]()  # for each value opened inside: whether it is in a whole call
        self._ambiguous = False  # a tag that closed one of those may have closed this value
        self.doubt: _Doubt | None = None

    def read(self, structured: bool) -> Reading[bool]:
        """Returns whether the value has an end, and moves past that."""
        scanner, fmt = self._scanner, self._fmt
        steps = {fmt.value_close: self._at_exact_close if structured else self._at_value_close}
        if not structured:
            steps[fmt.value_close.lstrip()] = self._at_value_close
            steps[fmt.tail + fmt.call_close] = self._at_call_close
            steps[fmt.call_open] = self._at_call_open
            steps[fmt.value_start] = self._at_value_open
        try:
            while (marker := (yield from scanner.until(tuple(steps), self._take))) != END:
                if (json := self._value.json) and json.in_string and not self.doubt:
                    scanner.skip_marker()
                elif (yield from steps[marker](scanner.position)):
                    return True
                if self.doubt and not scanner.rewinds_left:
                    break
                self._take()
        except CutShortError:
            if not (self.doubt and self.doubt.well_formed):
                raise
        if not self.doubt:
            return False
        scanner.rewinds_left = max(scanner.rewinds_left - 1, 0)
        return self._end(self.doubt)

    def _take(self, _text: str = "") -> None:
        if not self.doubt:
            self._show(self._scanner.position)

    def _show(self, end: int) -> None:
        self._value.add(self._scanner.text(self._shown, end))
        self._shown = end

    def _end(self, place: _Doubt) -> bool:
        self._show(place.value_end)
        self._scanner.seek(place.resume)
        return True

    def _at_exact_close(self, at: int) -> Reading[bool]:
        scanner, patterns = self._scanner, self._patterns
        scanner.skip_marker()
        here = _Doubt(at, scanner.position)
        follows = yield from self._peek(f"{patterns.value_open}|{patterns.call_close}")
        return follows and self._end(here)

    def _at_value_close(self, at: int) -> Reading[bool]:
        scanner, patterns, nested = self._scanner, self._patterns, self._nested
        scanner.skip_marker()
        here = _Doubt(at, scanner.position)
        if self._value.json and not self.doubt:
            return self._end(here)
        next_value = yield from self._peek(patterns.value_open)
        ends_call = yield from self._peek(patterns.call_close)
        if not (next_value or ends_call):
            if nested and not nested[-1]:
                nested.pop()
            elif not (nested or self.doubt) and (yield from self._peek(SPACE + END)):
                return self._end(here)
            return False
        yield from scanner.match(patterns.value_open if next_value else patterns.call_close)
        if not nested:
            self._show(at)
            self.doubt = here._replace(well_formed=True)
            is_sure = next_value or (yield from self._peek(patterns.call_open))
            return is_sure and self._end(here)
        if not nested[-1]:
            self.doubt = self.doubt or here
        elif not self.doubt:
            if not self._ambiguous and (yield from self._peek(patterns.reply_end)):
                self.doubt = here  # the call in the value is unfinished
            self._ambiguous |= bool(next_value or (yield from self._peek(patterns.call_open)))
        if ends_call:
            nested.pop()
        return False

    def _at_call_close(self, at: int) -> Reading[bool]:
        """The model may have left out the value's closing tag."""
        self._scanner.skip_marker()
        follower = f"{self._patterns.call_open}|{self._patterns.reply_end}"
        if not (self._nested or self.doubt) and (yield from self._peek(follower)):
            self.doubt = _Doubt(at, at)
        return False

    def _at_call_open(self, at: int) -> Reading[bool]:
        scanner, patterns = self._scanner, self._patterns
        if (yield from scanner.match(patterns.call_open + patterns.value_open)):
            self._nested.append(True)
        elif not (yield from scanner.match(patterns.call_open + patterns.call_close)):
            scanner.skip_marker()
        return False

    def _at_value_open(self, at: int) -> Reading[bool]:
        if not (tag := (yield from self._scanner.match(self._patterns.value_open))):
            self._scanner.skip_marker()
            return False
        if not (self._nested or self.doubt) and self._fmt.read_key(tag[1]) in self._missing:
            self.doubt = _Doubt(at, at)  # the closing tag before it may have been left out
        self._nested.append(self._nested[-1:] == [True])
        return False

    def _peek(self, pattern: str) -> Reading[bool]:
        return bool((yield from self._scanner.match(pattern, peek=True)))
