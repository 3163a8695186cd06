"""Streaming parser that splits model output into reasoning, content and tool calls.

The result does not depend on chunk boundaries. Only the format's markers and the whitespace
around them are dropped: a malformed tool call is returned as content.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from disagg.gateway.chat.formats.base import Call, ReplyFormat
from disagg.gateway.chat.grammars.schemas import Schema


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    """Reasoning and tool-call parser for one reply.

    `thinking`: the prompt has opened the reasoning. Without `tools`, calls are plain content. With
    `one_call`, parsing ends after the first. If `structured`, reasoning ends only at its marker."""

    def __init__(
        self,
        fmt: ReplyFormat,
        tools: Mapping[str, Schema],
        thinking: bool,
        one_call: bool = False,
        structured: bool = False,
    ) -> None:
        self._calls_end_thinking = bool(tools and fmt.calls_end_thinking and not structured)
        self._fmt, self._tools, self._one_call = fmt, tools, one_call
        self.markers, self.calls, self.done = fmt.markers, 0, False
        self._unread, self._out = "", Parsed()
        self._held = ""  # whitespace or a section's opening: text only if no call follows
        self._body: list[str] = []  # of the call that is open
        self._trimming = thinking  # whitespace is dropped until some text comes
        self._in_section = self._has_content = False
        self._take: Callable[[str], None] = self._take_start
        self._actions: dict[str, Callable[[], None]] = {fmt.think_open: self._open_reasoning}
        if thinking:
            self._open_reasoning()

    def push(self, text: str) -> Parsed:
        self._unread += text
        if self._take == self._take_start:
            self._look_for_reasoning()
        while not self.done:
            found = [(at, m) for m in self._actions if (at := self._unread.find(m)) >= 0]
            at, marker = min(found) if found else (self._safe_length(), "")
            before, self._unread = self._unread[:at], self._unread[at + len(marker) :]
            self._take(before)
            if not marker:
                break
            self._actions[marker]()
        parsed, self._out = self._out, Parsed()
        return parsed

    def flush(self) -> Parsed:
        """Returns what is still buffered at the end of the reply."""
        if self._take == self._take_start:
            self._open_content()
        if not self.done:
            self._take(self._unread)
            if self._take == self._body.append:
                self._emit_call_as_content()
            if self._take == self._take_content and (self._held.strip() or not self.calls):
                self._out.content += self._held
        return self._out

    def _safe_length(self) -> int:
        """The length of the unread text without any suffix that could start a marker."""
        text = self._unread
        for at in range(max(0, len(text) - max(map(len, self._actions), default=0)), len(text)):
            if any(marker.startswith(text[at:]) for marker in self._actions):
                return at
        return len(text)

    def _look_for_reasoning(self) -> None:
        """Switches to content unless the reply starts with the reasoning marker."""
        text, marker = self._unread.lstrip(), self._fmt.think_open
        if not (text.startswith(marker) or marker.startswith(text)):
            self._unread, self._held = self._held + self._unread, ""
            self._open_content()

    def _take_start(self, whitespace: str) -> None:
        self._held += whitespace

    def _open_reasoning(self) -> None:
        fmt, self._held, self._trimming = self._fmt, "", True
        self._take, self._actions = self._take_reasoning, {fmt.think_close: self._close_reasoning}
        if self._calls_end_thinking:
            self._actions[fmt.calls_open] = partial(self._close_reasoning, fmt.calls_open)

    def _take_reasoning(self, text: str) -> None:
        self._out.reasoning += self._hold_trailing_whitespace(text)

    def _close_reasoning(self, unread: str = "") -> None:
        self._unread, self._held, self._trimming = unread + self._unread, "", True
        self._open_content()

    def _open_content(self) -> None:
        fmt, self._take = self._fmt, self._take_content
        self._actions = dict.fromkeys(fmt.wrappers, lambda: None)
        if self._tools:
            self._actions[fmt.call_open] = self._open_call
        if self._tools and fmt.section_open:
            self._actions[fmt.section_open] = self._open_section
            self._actions[fmt.section_close] = self._close_section

    def _take_content(self, text: str) -> None:
        if shown := self._hold_trailing_whitespace(text):
            self._out.content, self._has_content = self._out.content + shown, True
        if not self._tools:  # no call can follow
            self._out.content, self._held = self._out.content + self._held, ""

    def _hold_trailing_whitespace(self, text: str) -> str:
        text = text.lstrip() if self._trimming and not self._held else text
        if not (solid := text.rstrip()):
            self._held += text
            return ""
        shown, self._held, self._trimming = self._held + solid, text[len(solid) :], False
        return shown

    def _open_section(self) -> None:
        if self._held.strip():  # the last one was empty
            self._out.content, self._held = self._out.content + self._held, ""
        self._held += self._fmt.section_open

    def _close_section(self) -> None:
        if not self._in_section:
            self._take_content(self._fmt.section_close)
        self._in_section = False

    def _open_call(self) -> None:
        self._body.clear()
        self._take, self._actions = self._body.append, {self._fmt.call_close: self._close_call}

    def _close_call(self) -> None:
        body = "".join(self._body)
        try:
            self._out.calls.append(self._fmt.read(body, self._tools))
        except ValueError:
            self._body.append(self._fmt.call_close)
            if not self._fmt.is_within_value(body):
                self._emit_call_as_content()
            return
        self.calls, self.done, self._in_section = self.calls + 1, self._one_call, True
        self._held, self._trimming = "", not self._has_content
        self._open_content()

    def _emit_call_as_content(self) -> None:
        self._open_content()
        self._take_content(self._fmt.call_open + "".join(self._body))
