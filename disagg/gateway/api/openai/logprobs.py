"""Formats logprobs for chat completions and for text completions."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1 import inference_pb2 as pb

_MIN_LOGPROB = -9999.0  # JSON has no infinity


class TokenLogprob(NamedTuple):
    token: int
    logprob: float | None  # a prompt's first token has none
    top: list[tuple[int, float]]


def output_logprobs(response: pb.GenerateResponse) -> Iterator[TokenLogprob]:
    for token, entry in zip(response.token_ids, response.logprobs, strict=True):
        top = zip(entry.top_ids, entry.top_logprobs, strict=True)
        yield TokenLogprob(token, entry.logprob, list(top))


def prompt_logprobs(prompt: pb.PromptLogprobs) -> Iterator[TokenLogprob]:
    top = list(zip(prompt.top_ids, prompt.top_logprobs, strict=True))
    width = len(top) // max(len(prompt.logprobs), 1)
    yield TokenLogprob(prompt.token_ids[0], None, [])
    for n, (token, logprob) in enumerate(zip(prompt.token_ids[1:], prompt.logprobs, strict=True)):
        yield TokenLogprob(token, logprob, top[n * width : (n + 1) * width])


class Logprobs:
    """Formats one choice's logprobs, and tracks its text offset."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer, self._offset = tokenizer, 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def for_chat(self, entries: Iterable[TokenLogprob]) -> dict[str, Any]:
        def described(token: int, logprob: float | None) -> dict[str, Any]:
            value = max(logprob or 0.0, _MIN_LOGPROB)
            return dict(token=self._name(token), logprob=value, bytes=list(self._bytes(token)))

        content = [
            described(token, logprob) | {"top_logprobs": [described(*other) for other in top]}
            for token, logprob, top in entries
        ]
        return {"content": content}

    def for_completion(self, entries: Iterable[TokenLogprob]) -> dict[str, Any]:
        tokens, logprobs, tops, offsets = [], list[Any](), list[Any](), []
        for token, logprob, top in entries:
            tokens.append(name := self._name(token))
            offsets.append(self._offset)
            if self._tokenizer and token not in self._tokenizer.special:
                self._offset += len(self._characters.decode(self._bytes(token)))
            if logprob is None:
                logprobs.append(None)
                tops.append(None)
                continue
            logprobs.append(max(logprob, _MIN_LOGPROB))
            others = {self._name(other): max(value, _MIN_LOGPROB) for other, value in top}
            tops.append(others | {name: logprobs[-1]})
        return dict(tokens=tokens, token_logprobs=logprobs, top_logprobs=tops, text_offset=offsets)

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.bytes_of(token) if self._tokenizer else b""

    def _name(self, token: int) -> str:
        """A token's text. It is used as a JSON key, so partial characters are escaped."""
        try:
            return (spelling := self._bytes(token)).decode() or f"token_id:{token}"
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
