"""Tokenizes long text in windows, several at a time, into the same tokens as the whole would give.

The tokenizers library takes over 100 bytes of memory for each byte that it is given at once.
"""

import os
import re
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import grpc

from disagg.common.rpc import CallError
from disagg.gateway.errors import ContextLengthError
from disagg.tokenizer.tokenizer import Piece, Tokenizer
from disagg.tokenizer.words import WordCounter

WINDOW, MAX_UNBROKEN_BYTES = 32 << 10, 1 << 20
_OVERLAP = 256  # characters on each side of a cut, in which its tokens are checked
# The character after a word. It comes first, since the search is quickest for a plain class.
_AFTER_WORD = re.compile(r"(?s)[\W\d](?:(?<=[^\W\d_].)|(?<=\d\W)|(?<=\S ))")
_USUAL_CHARS_PER_TOKEN = 6  # prose has about 4
# A text of so many characters takes long to refuse, so a sample first tells whether it may be.
SAMPLED_FROM, _SAMPLES, _SAMPLE = 512 << 10, 128, 256
_FAR_PAST = 1.15  # the quick count misses a token in eight, so it refuses nothing nearer the limit
_THREADS = min(8, len(os.sched_getaffinity(0)))
_one_long_window, _one_likely_refusal = threading.Lock(), threading.Lock()
_pool = ThreadPoolExecutor(_THREADS, "windows")

Encode = Callable[[str], list[int]]


def encode_pieces(tokenizer: Tokenizer, pieces: Sequence[Piece], most: int) -> Sequence[int]:
    """As `Tokenizer.encode_pieces`. Raises ContextLengthError once it knows that there are more
    than `most` tokens, and the text is not yet at its end."""

    def encode(control: bool, text: str) -> list[int]:
        return tokenizer.encode_pieces([Piece(text, control)]).ids

    encoders = {control: partial(encode, control) for control in (False, True)}
    return _encode(tokenizer, [(text, encoders[control]) for text, control in pieces], most)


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
    with _turn_if_likely_refused(tokenizer, texts, length, most):
        if not tokenizer.cuts_long_text or length > _USUAL_CHARS_PER_TOKEN * most:
            for ids in (ids for text, encode in texts for ids in _windows(text, encode)):
                if len(tokens) > most:
                    raise _past_context(len(tokens), most)
                tokens.fromlist(ids)
        if tokenizer.cuts_long_text:
            return array("I", (token for text, encode in texts for token in encode(text)))
        return tokens


@contextmanager
def _turn_if_likely_refused(
    tokenizer: Tokenizer, texts: list[tuple[str, Encode]], length: int, most: int
) -> Iterator[None]:
    """Long texts that seem past the context are counted one at a time, and none waits for that."""
    if length < SAMPLED_FROM or (estimate := _estimate(texts, length)) < most:
        yield
    elif _one_likely_refusal.acquire(blocking=False):
        try:
            if estimate > _FAR_PAST * most:
                slices = (part for text, _ in texts for part in _slices(text))
                _check_total(map(tokenizer.token_boundaries, slices), most)
            if tokenizer.words:
                _check_total(_counts_by_word(texts, tokenizer.words), most)
            yield
        finally:
            _one_likely_refusal.release()
    else:
        detail = f"the prompt seems to have over {most} tokens, and another such is being counted"
        raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, detail)


def _check_total(counts: Iterable[int], most: int) -> None:
    for total in accumulate(counts):
        if total > most:
            raise _past_context(total, most)


def _counts_by_word(texts: list[tuple[str, Encode]], words: WordCounter) -> Iterator[int]:
    def count(encode: Encode, text: str) -> Iterator[int]:
        return map(len, _windows(text, encode))

    for encode in dict.fromkeys(encode for _, encode in texts):
        slices = (part for text, own in texts if own is encode for part in _slices(text))
        yield from words.counts(slices, partial(count, encode))


def _slices(text: str) -> Iterator[str]:
    """Parts that are short enough to scan with the GIL held."""
    return (text[at : at + 4 * WINDOW] for at in range(0, len(text), 4 * WINDOW))


def _estimate(texts: list[tuple[str, Encode]], length: int) -> float:
    """The number of tokens, from evenly spaced samples."""
    apart, at, characters, tokens = length // _SAMPLES, 0, 0, 0
    for text, encode in texts:
        places = range(at, len(text), apart)
        if sample := "".join(text[place : place + _SAMPLE] for place in places):
            characters, tokens = characters + len(sample), tokens + len(encode(sample))
        at += len(places) * apart - len(text)
    return tokens * length / characters


def _windows(text: str, encode: Encode) -> Iterator[list[int]]:
    """Each window is tokenized after the text just before it, whose tokens are then dropped. Two
    windows must agree on the token before their cut: in a repeating text, they may not, and the
    windows that were begun after that cut are given up."""
    start, dropped, together = 0, 0, 1

    def window(first: int, end: int) -> list[int]:
        return _encode_window(text[max(0, first - _OVERLAP) : end], encode)

    while start < len(text):
        starts, planned = [start], list[tuple[int, list[int], Iterator[tuple[int, list[int]]]]]()
        while starts[-1] < len(text) and len(planned) < together:
            cuts = _cuts(text, starts[-1], encode)
            planned.append((*next(cuts), cuts))
            starts.append(planned[-1][0])
        results = (_pool.map if len(planned) > 1 else map)(window, starts, starts[1:])
        together = min(2 * together, 4 * _THREADS)
        for (planned_end, before, cuts), ids in zip(planned, results, strict=True):
            end = planned_end
            while end < len(text) and ids[-1:] != before[-1:]:
                end, before = next(cuts)
                ids = window(start, end)
            yield ids[dropped:]
            start, dropped = end, len(before)
            if end != planned_end:
                together = 1
                break


def _cuts(text: str, start: int, encode: Encode) -> Iterator[tuple[int, list[int]]]:
    """Ends of words whose tokens do not depend on what follows, each with the tokens of the overlap
    before it, and then the text's end. The search speeds up, which bounds their number."""
    at, step, last = start + WINDOW, 1, start + WINDOW + MAX_UNBROKEN_BYTES
    while found := _after_next_word(text, at + 1, last):
        first, cut = max(0, found.start() - _OVERLAP), found.start()
        before = encode(text[first:cut])
        if encode(text[first : cut + _OVERLAP])[: len(before)] == before:
            yield cut, before
            step *= 2  # a window was tokenized in vain
        at, step = cut + step, step + 1
    if len(text) > last:
        raise _unbroken()
    yield len(text), []


def _after_next_word(text: str, first: int, last: int) -> re.Match[str] | None:
    """In pieces, since a search holds the GIL."""
    starts = range(first, min(last, len(text)), WINDOW)
    found = (_AFTER_WORD.search(text, at, min(at + WINDOW, last)) for at in starts)
    return next(filter(None, found), None)


def _encode_window(window: str, encode: Encode) -> list[int]:
    if len(window) <= 2 * WINDOW:
        return encode(window)
    if len(window.encode()) > MAX_UNBROKEN_BYTES + 4 * (WINDOW + 2 * _OVERLAP):
        raise _unbroken()
    with _one_long_window:
        return encode(window)


def _past_context(count: int, most: int) -> ContextLengthError:
    return ContextLengthError("prompt", f"has over {count} tokens; the limit is {most}")


def _unbroken() -> ContextLengthError:
    return ContextLengthError("prompt", f"has over {MAX_UNBROKEN_BYTES} bytes with no word's end")
