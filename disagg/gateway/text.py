"""Tokens to text as they stream: whole characters only, and never a stop string or part of one."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Encoding, Tokenizer

from disagg.errors import ModelError

_UNFINISHED = "\ufffd"
_CONTEXT_TOKENS = 4


class Vocabulary:
    def __init__(self, file: Path) -> None:
        try:
            self._tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"cannot read {file}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = frozenset(number for number, token in added.items() if token.special)

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        """The batch form releases the GIL. Reading `ids` holds it, so check the length first."""
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)


class Detokenizer:
    """A token's text can depend on its neighbours (a leading space, half a character), so new
    tokens are decoded behind the last ones, whose own text is then cut off."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        if vocabulary.decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._pending: list[int] = []
        self._shown = len(vocabulary.decode(self._context))

    def push(self, token: int) -> str:
        if token in self._vocabulary.special:
            return ""
        self._pending.append(token)
        text = self._vocabulary.decode(self._context + self._pending)
        new = text.rstrip(_UNFINISHED)[self._shown :]
        self._shown += len(new)
        if new and not text.endswith(_UNFINISHED):
            self._context, self._pending = self._pending, []
            self._shown = len(self._vocabulary.decode(self._context))
        return new

    def flush(self) -> str:
        """At the end, bytes that never became a character."""
        return self._vocabulary.decode(self._context + self._pending)[self._shown :]


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = list(stops)
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """What may be shown now. An ending that could grow into a stop string is held back."""
        text = self._held + text
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        safe = 0 if self._stops else len(text)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held
