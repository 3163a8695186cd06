"""Formats logprobs for chat completions and for text completions."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1 import inference_pb2 as pb

_MIN_LOGPROB = -9999.0  # JSON has no infinity


class TokenLogprob(NamedTuple):
    token: int
    logprob: float | None  # a prompt's first token has none
    top: Iterable[tuple[int, float]]


def output_logprobs(response: pb.GenerateResponse) -> Iterator[TokenLogprob]:
    for token, entry in zip(response.token_ids, response.logprobs, strict=True):
        top = zip(entry.top_ids, entry.top_logprobs, strict=True)
        yield TokenLogprob(token, entry.logprob, top)


def prompt_logprobs(prompt: pb.PromptLogprobs) -> Iterator[TokenLogprob]:
    ids, values = prompt.top_ids, prompt.top_logprobs
    width = len(ids) // max(len(prompt.logprobs), 1)
    yield TokenLogprob(prompt.token_ids[0], None, [])
    for n, logprob in enumerate(prompt.logprobs):
        own = slice(n * width, (n + 1) * width)
        yield TokenLogprob(
            prompt.token_ids[n + 1], logprob, zip(ids[own], values[own], strict=True)
        )


class Logprobs:
    """Formats one choice's logprobs, as iterators for `json_pieces`, and tracks its text offset."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer, self._offset = tokenizer, 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def for_chat(self, entries: Iterable[TokenLogprob]) -> dict[str, Any]:
        def described(token: int, logprob: float | None) -> dict[str, Any]:
            value = max(logprob or 0.0, _MIN_LOGPROB)
            return dict(token=self._name(token), logprob=value, bytes=list(self._bytes(token)))

        content = (
            described(token, logprob) | {"top_logprobs": [described(*other) for other in top]}
            for token, logprob, top in entries
        )
        return {"content": content}

    def for_completion(self, entries: Callable[[], Iterable[TokenLogprob]]) -> dict[str, Any]:
        """Each of the four arrays takes its own pass over `entries`."""
        return dict(
            tokens=(self._name(entry.token) for entry in entries()),
            token_logprobs=(x and max(x, _MIN_LOGPROB) for _, x, _ in entries()),
            top_logprobs=map(self._alternatives, entries()),
            text_offset=(self._advance(entry.token) for entry in entries()),
        )

    def _alternatives(self, entry: TokenLogprob) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        top = *entry.top, (entry.token, entry.logprob)
        return {self._name(token): max(value, _MIN_LOGPROB) for token, value in top}

    def _advance(self, token: int) -> int:
        """Moves past a token, and returns the offset at which it began."""
        offset = self._offset
        if self._tokenizer and token not in self._tokenizer.special:
            self._offset += len(self._characters.decode(self._bytes(token)))
        return offset

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.bytes_of(token) if self._tokenizer else b""

    def _name(self, token: int) -> str:
        """A token's text. It is used as a JSON key, so partial characters are escaped."""
        try:
            return (spelling := self._bytes(token)).decode() or f"token_id:{token}"
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
