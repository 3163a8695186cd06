"""Tokenizes long text a window at a time, into the same tokens as the whole would give.

The tokenizers library takes over 100 bytes of memory for each byte that it is given at once.
"""

import re
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from disagg.gateway.errors import ContextLengthError
from disagg.tokenizer.tokenizer import Piece, Tokenizer

WINDOW, MAX_UNBROKEN_BYTES = 32 << 10, 1 << 20
_OVERLAP = 256  # characters on each side of a cut, in which its tokens are checked
_WORD_END = re.compile(r"[^\W\d_](?=[\W\d])|\d(?=\W)|\S(?= )")
_USUAL_CHARS_PER_TOKEN = 6  # prose has about 4
_one_long_window = threading.Lock()

Encode = Callable[[str], list[int]]


def encode_pieces(tokenizer: Tokenizer, pieces: Sequence[Piece], most: int) -> Sequence[int]:
    """As `Tokenizer.encode_pieces`. Raises ContextLengthError once it knows that there are more
    than `most` tokens, and the text is not yet at its end."""

    def encode(control: bool, text: str) -> list[int]:
        return tokenizer.encode_pieces([Piece(text, control)]).ids

    return _encode(tokenizer, [(text, partial(encode, control)) for text, control in pieces], most)


def encode_text(tokenizer: Tokenizer, text: str, add_special: bool, most: int) -> Sequence[int]:
    """The same, for `Tokenizer.encode`."""
    if len(text) <= WINDOW:
        return array("I", tokenizer.encode(text, add_special).ids)
    tokens = _encode(tokenizer, [(text, lambda part: tokenizer.encode(part, False).ids)], most)
    bare, framed = (tokenizer.encode("a", special).ids for special in (False, add_special))
    at = next(n for n in range(len(framed) + 1) if framed[n : n + len(bare)] == bare)
    return array("I", framed[:at]) + tokens + array("I", framed[at + len(bare) :])


def _encode(tokenizer: Tokenizer, texts: list[tuple[str, Encode]], most: int) -> "array[int]":
    # tiktoken needs little memory, and makes cuts of its own. Windows only tell if its text fits.
    tokens, length = array("I"), sum(len(text) for text, _ in texts)
    if not tokenizer.cuts_long_text or length > _USUAL_CHARS_PER_TOKEN * most:
        for ids in (ids for text, encode in texts for ids in _windows(text, encode)):
            if len(tokens) > most:
                raise ContextLengthError(
                    "prompt", f"has over {len(tokens)} tokens; the limit is {most}"
                )
            tokens.fromlist(ids)
    if tokenizer.cuts_long_text:
        return array("I", (token for text, encode in texts for token in encode(text)))
    return tokens


def _windows(text: str, encode: Encode) -> Iterator[list[int]]:
    """Each window is tokenized after the text just before it, whose tokens are then dropped. Two
    windows must agree on the token before their cut: in a repeating text, they may not."""
    start = dropped = 0
    while start < len(text):
        for end, before in _cuts(text, start, encode):
            ids = _encode_window(text[max(0, start - _OVERLAP) : end], encode)
            if end == len(text) or ids[-1:] == before[-1:]:
                break
        yield ids[dropped:]
        start, dropped = end, len(before)


def _cuts(text: str, start: int, encode: Encode) -> Iterator[tuple[int, list[int]]]:
    """Ends of words whose tokens do not depend on what follows, each with the tokens of the overlap
    before it, and then the text's end. The search speeds up, which bounds their number."""
    at, step, last = start + WINDOW, 1, start + WINDOW + MAX_UNBROKEN_BYTES
    while found := _WORD_END.search(text, at, last):
        first, cut = max(0, found.end() - _OVERLAP), found.end()
        before = encode(text[first:cut])
        if encode(text[first : cut + _OVERLAP])[: len(before)] == before:
            yield cut, before
            step *= 2  # a window was tokenized in vain
        at, step = cut + step, step + 1
    if len(text) > last:
        raise _unbroken()
    yield len(text), []


def _encode_window(window: str, encode: Encode) -> list[int]:
    if len(window) <= 2 * WINDOW:
        return encode(window)
    if len(window.encode()) > MAX_UNBROKEN_BYTES + 4 * (WINDOW + 2 * _OVERLAP):
        raise _unbroken()
    with _one_long_window:
        return encode(window)


def _unbroken() -> ContextLengthError:
    return ContextLengthError("prompt", f"has over {MAX_UNBROKEN_BYTES} bytes with no word's end")
