"""What the reply parser gives out: pieces of reasoning, content and tool calls, in order."""

from typing import Literal, NamedTuple


class Event(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str  # for "call", the name of the tool; its arguments follow


class OpenCall:
    """A tool call that is being read. It is held back until its arguments exceed `hold` characters.

    Only a well-formed call gets its closing brace, so no other can be taken for a valid one."""

    def __init__(self, name: str, events: list[Event], hold: float) -> None:
        self.name, self.announced = name, False
        self._events, self._hold, self._held = events, hold, list[str]()
        self.add("{")

    def add(self, text: str) -> None:
        """Appends to the JSON text of the arguments."""
        self._held.append(text)
        self._hold -= len(text)
        if self.announced or self._hold < 0:
            self.announce()

    def announce(self) -> None:
        if not self.announced:
            self._events.append(Event("call", self.name))
        if text := "".join(self._held):
            self._events.append(Event("arguments", text))
        self.announced, self._held = True, []
