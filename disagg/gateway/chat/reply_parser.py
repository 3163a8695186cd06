"""Streaming parser that splits model output into reasoning, content and tool calls.

The result does not depend on chunk boundaries, and the time is linear in the output. Only the
format's markers and the whitespace around them are dropped.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from disagg.gateway.chat.formats.base import NAME, SPACE, ReplyFormat
from disagg.gateway.chat.formats.json_calls import JsonCalls
from disagg.gateway.chat.formats.tagged_calls import TaggedCalls
from disagg.gateway.chat.grammars.schemas import Schema
from disagg.gateway.chat.parsing.events import Event, OpenCall
from disagg.gateway.chat.parsing.json_reader import JsonReader
from disagg.gateway.chat.parsing.scanner import END, CutShortError, Reading, Scanner
from disagg.gateway.chat.parsing.tagged_reader import TaggedReader
from disagg.tokenizer.control_tokens import ControlTokens

# A bare call may still turn out to be other JSON, so it streams only from this many characters.
BARE_CALL_HOLD = 256
_BEFORE_BARE_CALL = rf"{SPACE}(?:<\|python_tag\|>{SPACE})?(?=\{{)"


@dataclass(frozen=True)
class ParserOptions:
    tools: Mapping[str, Schema] = field(default_factory=dict)  # without any, calls are content
    # Where the prompt leaves off. At "reply", the model may still open its reasoning.
    start: Literal["reply", "reasoning", "content"] = "reply"
    continued: bool = False  # the prompt ends in the middle of that text
    one_call: bool = False  # parsing ends after the first
    stream_calls: bool = False  # if not, a malformed or unfinished call is content
    # What a grammar has enforced: the reply's layout, the content's form, and whole schemas.
    structured: bool = False
    structured_content: bool = False
    strict: Collection[str] = ()


class ReplyParser:
    """Reasoning and tool-call parser for one reply."""

    def __init__(self, fmt: ReplyFormat, options: ParserOptions, control: ControlTokens) -> None:
        self._fmt, self.options = fmt, options
        # The control tokens that the markers are made of. Push these with `is_token`.
        self.tokens = tuple(sorted(set(control.pattern.findall("\n".join(fmt.markers)))))
        self._scanner = scanner = Scanner(self.tokens)
        self._json = JsonReader(fmt, scanner)
        self._reader: JsonReader | TaggedReader = self._json
        if isinstance(fmt, TaggedCalls):
            settings = options.tools, options.structured, options.strict
            self._reader = TaggedReader(fmt, scanner, *settings)
        self._is_object = isinstance(fmt, JsonCalls) and fmt.is_object
        self._openers = (fmt.section_open, fmt.call_open) if options.tools and not fmt.bare else ()
        self._events, self._spaces = list[Event](), list[str]()
        self._trimming = self._has_content = self._has_calls = self.done = False
        self.reasoning_end: float = 0  # compare with `length`
        self._parsing = self._reply()

    @property
    def length(self) -> int:
        """How much has been pushed."""
        return self._scanner.length

    @property
    def in_value(self) -> bool:
        """Whether the text so far ends inside an argument."""
        return self._reader.in_value

    def push(self, text: str, is_token: bool = False) -> list[Event]:
        self._scanner.feed(text, is_token)
        return self._advance()

    def flush(self, cut: bool = False) -> list[Event]:
        """Ends the reply. `cut`: max_tokens did that, and not the model."""
        self._scanner.close(cut)
        return self._advance()

    def _advance(self) -> list[Event]:
        next(self._parsing, None)
        events = self._events.copy()
        self._events.clear()
        return events

    def _reply(self) -> Reading[None]:
        scanner, start = self._scanner, self.options.start
        try:
            opening = SPACE + re.escape(self._fmt.think_open)
            if start == "reasoning" or (start == "reply" and (yield from scanner.match(opening))):
                yield from self._reasoning()
            if self._fmt.bare and self.options.tools and start != "content":
                yield from self._bare_calls()
            yield from self._content()
        except CutShortError:
            if not self._has_calls:  # after a call, it is the start of a marker
                self._take_content(scanner.text(scanner.position, scanner.length))
        if not self._has_calls:
            self._events.append(Event("content", "".join(self._spaces)))

    def _reasoning(self) -> Reading[None]:
        """Reads up to the answer. A model may start that without closing its reasoning, but may
        also just mention a marker. So text is held back from there, until either is certain."""
        scanner, fmt = self._scanner, self._fmt
        starts = () if self.options.structured else (*self._openers, fmt.content_open)
        shown, holding = scanner.position, False
        self.reasoning_end, self._trimming = math.inf, not self.options.continued

        def show(end: int) -> None:
            nonlocal shown
            self._take("reasoning", scanner.text(shown, end))
            shown = end

        def take(_text: str = "") -> None:
            if not holding:
                show(scanner.position)

        markers = fmt.think_close, *starts
        try:
            while (marker := (yield from scanner.until(markers, take))) in starts:
                holding = holding or marker == fmt.content_open or (yield from self._starts_call())
                scanner.skip_marker()
                take()
        except CutShortError:
            show(scanner.length)
            scanner.seek(scanner.length)
            marker, holding = END, False
        if marker == END and holding:
            scanner.seek(shown)
            scanner.seek((yield from self._find_answer()))
        show(scanner.position)
        if marker != END:
            scanner.skip_marker()
        if marker != END or holding:
            self.reasoning_end = scanner.position
        self._spaces, self._trimming = [], True

    def _find_answer(self) -> Reading[int]:
        """Where unclosed reasoning ends: at the content's marker, or at the calls that end it."""
        scanner, fmt, calls = self._scanner, self._fmt, list[int]()

        def take(text: str) -> None:
            if not text.isspace():
                calls.clear()

        markers = *self._openers, fmt.section_close, *fmt.wrappers
        while (marker := (yield from scanner.until(markers, take))) not in (END, fmt.content_open):
            start = scanner.position
            if marker in self._openers and (name := (yield from self._head())) is not None:
                calls.append(start)
                if not (yield from self._arguments(OpenCall(name, [], math.inf))):
                    calls.clear()
            else:
                if marker in self._openers:  # only a mention
                    calls.clear()
                scanner.skip_marker()
        return calls[0] if calls else scanner.position

    def _content(self) -> Reading[None]:
        scanner, fmt, options, in_section = self._scanner, self._fmt, self.options, False
        markers = *self._openers, fmt.section_close if self._openers else "", *fmt.wrappers
        while not self.done:
            if (marker := (yield from scanner.until(markers, self._take_content))) == END:
                return
            # What a grammar took for text must not become a call that it has not checked.
            is_text = options.structured and not (in_section or marker == fmt.calls_open)
            is_text |= options.structured_content and self._has_content
            if marker in self._openers and not is_text and (yield from self._starts_call()):
                in_section |= yield from self._call(scanner.position)
                continue
            scanner.skip_marker()
            if marker == fmt.section_close and in_section:
                in_section, self._spaces = False, []
            elif marker not in fmt.wrappers:
                self._take_content(marker)

    def _bare_calls(self) -> Reading[None]:
        before = _BEFORE_BARE_CALL
        if self.options.structured:
            before = f"{SPACE}(?={re.escape(self._fmt.call_start)})"
        while not self.done and (yield from self._starts_call(before)):
            start = self._scanner.position
            yield from self._scanner.match(before)
            if not (yield from self._call(start)):
                return

    def _call(self, start: int) -> Reading[bool]:
        """Reads a call. Returns False if it is content instead, which it is from `start`."""
        scanner, options, name = self._scanner, self.options, (yield from self._head()) or ""
        streams = options.stream_calls and bool(re.fullmatch(NAME, name))
        hold = BARE_CALL_HOLD if self._fmt.bare and not options.structured else 0
        call = OpenCall(name, self._events, hold if streams else math.inf)
        try:
            valid = yield from self._arguments(call)
        except CutShortError:
            valid = False
            scanner.seek(scanner.length)
            if streams:
                call.announce()
        if valid:
            call.add("}")
            call.announce()
        if not call.announced:
            self._take_content(scanner.text(start, scanner.position))
            return False
        self._has_calls, self.done = True, options.one_call and valid
        self._spaces, self._trimming = [], not self._has_content
        return True

    def _arguments(self, call: OpenCall) -> Reading[bool]:
        read = (
            self._json.read_named_last if self._is_object and not call.name else self._reader.read
        )
        return (yield from read(call)) and bool(re.fullmatch(NAME, call.name))

    def _starts_call(self, before: str = "") -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.position
        try:
            return (
                bool((yield from scanner.match(before))) and (yield from self._head()) is not None
            )
        finally:
            scanner.seek(start)

    def _head(self) -> Reading[str | None]:
        """Reads a call up to its arguments, and returns its name: "" if that is still to come.
        Returns None if no call starts here, and then the position is anywhere in the attempt."""
        scanner, fmt = self._scanner, self._fmt
        section = f"(?:{re.escape(fmt.section_open)}{SPACE})?" if fmt.section_open else ""
        opening = section + re.escape(fmt.call_open)
        if head := (yield from scanner.match(opening + fmt.head_pattern)):
            if (name := head[1].strip()) in self.options.tools:
                return name
            return name if (yield from scanner.match(fmt.unknown_tool_pattern, peek=True)) else None
        if self._is_object:
            return "" if (yield from scanner.match(rf'{opening}(?={SPACE}\{{{SPACE}")')) else None
        return None

    def _take_content(self, text: str) -> None:
        self._has_content |= self._take("content", text)
        if not self.options.tools:  # no call can follow
            self._events.append(Event("content", "".join(self._spaces)))
            self._spaces = []

    def _take(self, kind: Literal["reasoning", "content"], text: str) -> bool:
        """Gives out text, but holds back its trailing whitespace. Returns whether any went out."""
        text = text.lstrip() if self._trimming else text
        if solid := text.rstrip():
            self._events.append(Event(kind, "".join(self._spaces) + solid))
            self._spaces, self._trimming = [], False
        self._spaces.append(text[len(solid) :])
        return bool(solid)
