"""Parts a reply into reasoning, content and calls as it streams.

The result does not depend on where the text is cut. Nothing is lost but the format's own markers
and the whitespace around them: a call that cannot be read comes back as content.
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
    """`thinking`: the prompt has opened the reasoning. Without `tools`, calls are only content.
    With `one_call`, nothing after the first is read. If a grammar has `constrained` the reply,
    its reasoning ends only where that grammar's does."""

    def __init__(
        self,
        form: ReplyFormat,
        tools: Mapping[str, Schema],
        thinking: bool,
        one_call: bool = False,
        constrained: bool = False,
    ) -> None:
        self._calls_end_thinking = bool(tools and form.calls_end_thinking and not constrained)
        self._form, self._tools, self._one_call = form, tools, one_call
        self.markers, self.calls, self.done = form.markers, 0, False
        self._unread, self._out = "", Parsed()
        self._gap = ""  # whitespace or a section's opening: text only if no call follows
        self._body: list[str] = []  # of the call that is open
        self._trimming = thinking  # whitespace is dropped until some text comes
        self._in_section = self._has_content = False
        self._take: Callable[[str], None] = self._take_start
        self._actions: dict[str, Callable[[], None]] = {form.think_open: self._open_reasoning}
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
        """At the end."""
        if self._take == self._take_start:
            self._open_content()
        if not self.done:
            self._take(self._unread)
            if self._take == self._body.append:
                self._give_back_call()
            if self._take == self._take_content and (self._gap.strip() or not self.calls):
                self._out.content += self._gap
        return self._out

    def _safe_length(self) -> int:
        """Of the unread text, short of an ending that could grow into a marker."""
        text = self._unread
        for at in range(max(0, len(text) - max(map(len, self._actions), default=0)), len(text)):
            if any(marker.startswith(text[at:]) for marker in self._actions):
                return at
        return len(text)

    def _look_for_reasoning(self) -> None:
        """It can open only at the very start."""
        text, marker = self._unread.lstrip(), self._form.think_open
        if not (text.startswith(marker) or marker.startswith(text)):
            self._unread, self._gap = self._gap + self._unread, ""
            self._open_content()

    def _take_start(self, whitespace: str) -> None:
        self._gap += whitespace

    def _open_reasoning(self) -> None:
        form, self._gap, self._trimming = self._form, "", True
        self._take, self._actions = self._take_reasoning, {form.think_close: self._close_reasoning}
        if self._calls_end_thinking:
            self._actions[form.calls_open] = partial(self._close_reasoning, form.calls_open)

    def _take_reasoning(self, text: str) -> None:
        self._out.reasoning += self._short_of_its_last_whitespace(text)

    def _close_reasoning(self, unread: str = "") -> None:
        self._unread, self._gap, self._trimming = unread + self._unread, "", True
        self._open_content()

    def _open_content(self) -> None:
        form, self._take = self._form, self._take_content
        self._actions = dict.fromkeys(form.wrappers, lambda: None)
        if self._tools:
            self._actions[form.call_open] = self._open_call
        if self._tools and form.section_open:
            self._actions[form.section_open] = self._open_section
            self._actions[form.section_close] = self._close_section

    def _take_content(self, text: str) -> None:
        if shown := self._short_of_its_last_whitespace(text):
            self._out.content, self._has_content = self._out.content + shown, True
        if not self._tools:  # no call can follow
            self._out.content, self._gap = self._out.content + self._gap, ""

    def _short_of_its_last_whitespace(self, text: str) -> str:
        text = text.lstrip() if self._trimming and not self._gap else text
        if not (solid := text.rstrip()):
            self._gap += text
            return ""
        shown, self._gap, self._trimming = self._gap + solid, text[len(solid) :], False
        return shown

    def _open_section(self) -> None:
        if self._gap.strip():  # the last one was empty
            self._out.content, self._gap = self._out.content + self._gap, ""
        self._gap += self._form.section_open

    def _close_section(self) -> None:
        if not self._in_section:
            self._take_content(self._form.section_close)
        self._in_section = False

    def _open_call(self) -> None:
        self._body.clear()
        self._take, self._actions = self._body.append, {self._form.call_close: self._close_call}

    def _close_call(self) -> None:
        body = "".join(self._body)
        try:
            self._out.calls.append(self._form.read(body, self._tools))
        except ValueError:
            self._body.append(self._form.call_close)
            if not self._form.is_within_value(body):
                self._give_back_call()
            return
        self.calls, self.done, self._in_section = self.calls + 1, self._one_call, True
        self._gap, self._trimming = "", not self._has_content
        self._open_content()

    def _give_back_call(self) -> None:
        self._open_content()
        self._take_content(self._form.call_open + "".join(self._body))
