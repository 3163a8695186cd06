"""A model's tokenizer, from tokenizer.json or from Kimi's tiktoken.model."""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import tokenizers

from disagg.common import hub
from disagg.common.errors import ModelError
from disagg.tokenizer import tiktoken_model
from disagg.tokenizer.control_tokens import ControlTokens, any_of, is_escaped, unescape
from disagg.tokenizer.words import WordCounter, word_counter

# A byte-level tokenizer spells a byte as itself if that prints, and else as one from U+0100 on.
_PRINTING = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {byte: byte for byte in _PRINTING} | dict(
    enumerate((byte for byte in range(0x100) if byte not in _PRINTING), 0x100)
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Checkpoints leave some control tokens unmarked as special, such as <think> and <｜User｜>. Other
# added tokens, such as runs of spaces, are ordinary vocabulary.
_TAG = re.compile(r"[<\[｜].+[>\]｜]")
# tiktoken fails on very long runs, so text is split at the limits that Kimi's tokenizer uses.
_LONGEST_PART, _LONGEST_RUN = 400_000, 25_000
_DECODED_WITH_GIL = 1024  # tokens; the batch call releases it
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN + 1},}}|(?<!\S)\S{{{_LONGEST_RUN + 1},}}")


class Encoded(Protocol):
    @property
    def ids(self) -> list[int]: ...

    def __len__(self) -> int: ...


class Piece(NamedTuple):
    """A segment of a prompt that is tokenized separately."""

    text: str
    control: bool = False  # whether the control tokens that it spells count, unless escaped


class _EscapedEncoder:
    """Tokenizes text that has escaped control tokens. It shares the tokenizer's vocabulary, but
    knows the control tokens only by secret aliases, so their own spelling is ordinary text."""

    def __init__(self, original: tokenizers.Tokenizer, control: ControlTokens) -> None:
        self._tokenizer, self._pattern = tokenizers.Tokenizer(original.model), control.pattern
        self._tokenizer.normalizer = original.normalizer
        self._tokenizer.pre_tokenizer = original.pre_tokenizer
        secret, added = secrets.token_hex(16), original.get_added_tokens_decoder()
        self._aliases = {text: f"<{secret}:{number}>" for text, number in control.ids.items()}
        for token in added.values():
            token.content = self._aliases.get(token.content, token.content)
        self._tokenizer.add_tokens(list(added.values()))
        self._ids = {self._tokenizer.token_to_id(t.content): n for n, t in added.items()}

    def encode(self, text: str, control: bool) -> list[int]:
        text = self._pattern.sub(lambda found: self._aliases[found[0]], text) if control else text
        (encoding,) = self._tokenizer.encode_batch_fast([unescape(text)], add_special_tokens=False)
        return [self._ids.get(token, token) for token in encoding.ids]


class Tokenizer:
    cuts_long_text = False  # at places of its own, which no other cuts would reproduce
    words: WordCounter | None = None

    def __init__(self, file: Path) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"cannot read {file}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.words = word_counter(self._tokenizer)
        decoder = self._tokenizer.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["Ã©"]) == "é"
        added = self._tokenizer.get_added_tokens_decoder()
        special = (number for number, token in added.items() if token.special)
        self._set_added({token.content: number for number, token in added.items()}, special)

    def encode(self, text: str, add_special_tokens: bool) -> Encoded:
        """Tokenizes text without the GIL. Reading `ids` holds it."""
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]

    def encode_pieces(self, pieces: Iterable[Piece]) -> Encoded:
        ids = _Ids()
        for text, control in pieces:
            as_written = not is_escaped(text) and (control or not self.control.pattern.search(text))
            ids += self.encode(text, False).ids if as_written else self._encode_text(text, control)
        return ids

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        if len(tokens) > _DECODED_WITH_GIL:
            return self._tokenizer.decode_batch([tokens], skip_special_tokens=not special)[0]
        return self._tokenizer.decode(tokens, skip_special_tokens=not special)

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, which may be part of a UTF-8 character."""
        spelling = self._tokenizer.id_to_token(token) or ""
        if spelling in self.added:
            return spelling.encode()
        if self._is_byte_level:
            return spelling.translate(_BYTE_OF).encode("latin-1", "replace")
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("\u2581", " ").encode()

    def bytes_after(self, before: Sequence[int], token: int) -> bytes:
        """The bytes that `token` adds. SentencePiece drops the space that starts a text."""
        if self._is_byte_level or _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""):
            return self.bytes_of(token)
        return self.decode([*before, token], True)[len(self.decode(before, True)) :].encode()

    def token_boundaries(self, text: str) -> int:
        """How many places in a text, at least, lie between two tokens. It is far quicker than
        tokenizing."""
        if (apart := self._pairs_in_no_token) is None:
            return 0
        data = np.frombuffer(text.encode(), np.uint8)
        return int(np.count_nonzero(apart[data[:-1], data[1:]]))

    def split(self, text: str) -> list[str | int]:
        """Splits text into the ids of its added tokens and the strings between them."""
        parts = enumerate(self._any_added.split(text))
        return [self.added[part] if n % 2 else part for n, part in parts if part]

    def _set_added(self, added: dict[str, int], special: Iterable[int]) -> None:
        self.added, self.special = added, frozenset(special)
        self._any_added = re.compile(f"({any_of(added)})")
        self.control = ControlTokens(
            {text: n for text, n in added.items() if n in self.special or _TAG.fullmatch(text)}
        )

    @cached_property
    def _escaped_encoder(self) -> _EscapedEncoder:
        return _EscapedEncoder(self._tokenizer, self.control)

    @cached_property
    def _pairs_in_no_token(self) -> np.ndarray | None:
        """[256, 256] of bytes. None unless a text's tokens spell exactly its bytes."""
        added = self._tokenizer.get_added_tokens_decoder().values()
        strips = any(token.lstrip or token.rstrip for token in added)
        if strips or self._tokenizer.normalizer or not self._is_byte_level:
            return None
        apart = np.ones((256, 256), bool)
        tokens = set(map(self.bytes_of, self._tokenizer.get_vocab().values()))
        for pair in {pair for token in tokens for pair in pairwise(token)}:
            apart[pair] = False
        # No place counts beside a digit, of which escapes are made, or a byte that may be dropped.
        for byte in (bytes([value]) for value in range(256)):
            lost = byte.isascii() and not self.encode(byte.decode(), False).ids
            if lost or byte.isdigit() or byte not in tokens:
                apart[byte[0]] = apart[:, byte[0]] = False
        return apart

    def _encode_text(self, text: str, control: bool) -> list[int]:
        return self._escaped_encoder.encode(text, control)


class _Tiktoken(Tokenizer):
    cuts_long_text = _is_byte_level = True
    _pairs_in_no_token = None  # tiktoken is quick enough

    def __init__(self, folder: Path) -> None:
        self._encoding = encoding = tiktoken_model.read_encoding(folder)
        added = {name: encoding.encode_single_token(name) for name in encoding.special_tokens_set}
        settings = hub.read_json(folder / "tokenizer_config.json", optional=True)
        named = settings.get("added_tokens_decoder", {})
        shown = {int(number) for number, token in named.items() if not token.get("special", True)}
        self._set_added(added, set(added.values()) - shown)

    def encode(self, text: str, add_special_tokens: bool) -> Encoded:
        ids = _Ids()
        for part in _bounded_parts(text):
            ids += self._encoding.encode(part, allowed_special="all")
        return ids

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        shown = (token for token in tokens if special or token not in self.special)
        return b"".join(map(self.bytes_of, shown)).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        try:
            return self._encoding.decode_single_token_bytes(token)
        except KeyError:  # the model has more ids than its tokenizer
            return b""

    def _encode_text(self, text: str, control: bool) -> list[int]:
        ids = list[int]()
        for n, between in enumerate(self.control.pattern.split(text) if control else [text]):
            for part in _bounded_parts(unescape(between)):
                ids += [self.added[part]] if n % 2 else self._encoding.encode_ordinary(part)
        return ids


class _Ids(list[int]):
    @property
    def ids(self) -> list[int]:
        return self


def read_tokenizer(folder: Path) -> Tokenizer | None:
    if (file := folder / "tokenizer.json").exists():
        return Tokenizer(file)
    return _Tiktoken(folder) if (folder / tiktoken_model.FILE).exists() else None


def _bounded_parts(text: str) -> Iterator[str]:
    for part in _cut(text, range(_LONGEST_PART, len(text), _LONGEST_PART)):
        runs = (run.span() for run in _LONG_RUN.finditer(part))
        yield from _cut(part, [at for run in runs for at in range(*run, _LONGEST_RUN)[1:]])


def _cut(text: str, places: Sequence[int]) -> Iterator[str]:
    return (text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True))
