"""Base class of the model-specific formats for reasoning and tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from disagg.gateway.chat.grammars.lark import Lark
from disagg.gateway.chat.grammars.schemas import Schema

NAME = r"[\w.:/-]+"  # of a tool
# Parts of the patterns that replies are read with. All are bounded, because one is tried again
# with each token. A surrogate stands for a control token.
SPACE = r"\s{0,64}+"
ANY_NAME = r"([^<\ud800-\udfff]{0,300}?)"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ReplyFormat(ABC):
    """A model's markers for reasoning, content and tool calls. Each part is optional."""

    think_open: str = "<think>"
    think_close: str = "</think>"
    content_open: str = ""
    content_close: str = ""
    section_open: str = ""
    section_close: str = ""
    call_open: str
    head: str  # of a call, before its arguments; it has $NAME, and may have $NUMBER
    head_pattern: str  # reads it, with the name in group 1; it must not end in something optional
    # What must follow the head if no tool has that name, where ordinary text can look like a head.
    unknown_tool_pattern: str = ""
    tail: str = ""  # after the arguments
    call_close: str
    reply_close: str = ""  # before the end-of-sequence token
    # Whitespace as the model was trained to write it. A parser accepts any.
    before_calls: str = ""
    before_call: str = ""
    between_calls: str = ""
    after_calls: str = ""
    inner_markers: tuple[str, ...] = ()  # whatever else in a call may be a special token
    numbers_calls: bool = False  # a call's id must be functions.NAME:NUMBER
    # Calls have no markers: a reply is either content, or JSON objects that name tools.
    bare: bool = False

    @property
    def markers(self) -> list[str]:
        outer = self.think_open, self.think_close, *self.wrappers, self.section_open
        return [*outer, self.section_close, self.call_open, self.call_close, *self.inner_markers]

    @property
    def wrappers(self) -> list[str]:
        """Markers around the content, which the parser drops."""
        return list(filter(None, (self.content_open, self.content_close, self.reply_close)))

    @property
    def calls_open(self) -> str:
        """The first marker after the content, if there are calls."""
        return self.section_open or self.call_open

    @property
    def call_start(self) -> str:
        """What a call has before its name."""
        return self.call_open + self.head.partition("$")[0]

    def write_calls(self, calls: Sequence[Call]) -> str:
        written = (
            f"{self.before_call}{self.call_open}{self.write(call, n)}{self.call_close}"
            for n, call in enumerate(calls)
        )
        body = self.between_calls.join(written)
        return f"{self.section_open}{body}{self.after_calls}{self.section_close}"

    def write_head(self, name: str, number: int) -> str:
        return self.head.replace("$NUMBER", str(number)).replace("$NAME", name)

    def head_rule(self, lark: Lark, lead: str, name: str) -> str:
        parts = (lead + self.head.replace("$NAME", name)).split("$NUMBER")
        return " /[0-9]{1,6}/ ".join(map(lark.literal, parts))

    @abstractmethod
    def write(self, call: Call, number: int) -> str:
        """Serialises a tool call: the text between `call_open` and `call_close`."""

    @abstractmethod
    def call_rule(self, lark: Lark, lead: str, name: str, schema: Schema, strict: bool) -> str:
        """The grammar rule for `lead`, a call of this tool, and `call_close`."""
