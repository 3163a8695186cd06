"""Counts a long text's tokens by tokenizing each distinct word once.

A model merges only within the pieces that its pre-tokenizer makes, and no pattern listed here looks
behind. So a cut between two pieces changes no token, if the text before it splits the same at a
text's end. Under each pattern, that holds of two kinds of cut:

- Before a space that precedes an ASCII letter or punctuation mark. Only whitespace can take a space
  after it, and `\\s+(?!\\S)` leaves this one, so the run ends where the text would.
- After an ASCII letter that precedes another kind of ASCII character. Only letters follow a letter.
"""

import json
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tokenizers

from disagg.tokenizer.control_tokens import any_of, is_escaped

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD, _SYMBOLS = r"[^\r\n\p{L}\p{N}]?\p{L}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
)
# Each is a pre-tokenizer's steps. A step is the pattern of a Split, or else its type.
KNOWN_STEPS = (
    ("ByteLevel",),  # GPT-2
    ("Digits", "ByteLevel"),  # SmolLM2
    (rf"{_CONTRACTION}|{_WORD}|\p{{N}}{{1,3}}|{_SYMBOLS}|{_SPACES}",),  # GLM, Llama 3
    (rf"{_CONTRACTION}|{_WORD}|\p{{N}}|{_SYMBOLS}|{_SPACES}",),  # Qwen
    (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        rf"{_DEEPSEEK_WORDS}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    ),  # DeepSeek
)
_MOST_DISTINCT, _LONGEST = 100_000, 1024  # of words; they bound the memory
_TO_LAST_LETTER = re.compile("[^A-Za-z]+[A-Za-z]*|[A-Za-z]+")

# The number of tokens in a text, in parts.
Count = Callable[[str], Iterable[int]]


class WordCounter:
    def __init__(self, added: list[str], firsts: str) -> None:
        """`firsts` are the characters that may begin a word. The first of them is a letter."""
        self._letter, self._space = firsts[0], re.compile(f" (?=[{re.escape(firsts)}])")
        self._added = re.compile(any_of(added))

    def counts(self, slices: Iterable[str], count: Count) -> Iterator[int]:
        """Numbers whose running total never passes the tokens of the text that `slices` are from.
        It leaves out very long words, and each slice's first and last, which may be cut."""
        words = Counter[str]()
        for text in slices:
            words.update(self._space.split(text)[1:-1])
            if len(words) > _MOST_DISTINCT:
                yield from self._counts(words, count)
                words.clear()
        yield from self._counts(words, count)

    def _counts(self, words: Counter[str], count: Count) -> Iterator[int]:
        """A word is cut after each run of letters. A letter stands in for what preceded a part."""
        parts, stand_ins = defaultdict[str, int](int), 0
        for word, frequency in words.items():
            if len(word) > _LONGEST:
                continue
            is_plain = word.isascii() and not (is_escaped(word) or self._added.search(word))
            may_cut = is_plain and len(parts) < _MOST_DISTINCT
            first, *rest = _TO_LAST_LETTER.findall(word) if may_cut else [word]
            parts[first] += frequency
            for part in rest:
                parts[self._letter + part] += frequency
            stand_ins += frequency * len(rest)
        yield -stand_ins * sum(count(" " + self._letter))
        by_frequency = defaultdict[int, list[str]](list)
        for part, frequency in parts.items():
            by_frequency[frequency].append(part)
        for frequency, group in sorted(by_frequency.items(), reverse=True):
            yield from (frequency * tokens for tokens in count(" " + " ".join(group)))


def word_counter(tokenizer: tokenizers.Tokenizer) -> WordCounter | None:
    """None unless the cuts are known to be safe for this tokenizer."""
    added = tokenizer.get_added_tokens_decoder().values()
    # An added token ends the text before it, where a run of whitespace would keep its last space.
    taken = {unicodedata.normalize("NFD", token.content)[:1] for token in added} | {"<"}
    firsts = "".join(c for c in string.ascii_letters + string.punctuation if c not in taken)
    if (
        tuple(filter(None, map(_step, _parts(tokenizer.pre_tokenizer)))) not in KNOWN_STEPS
        or any(part["type"] != "NFC" for part in _parts(tokenizer.normalizer))
        or any(token.rstrip or token.single_word or " " in token.content for token in added)
        or not firsts[:1].isalpha()
    ):
        return None
    return WordCounter([token.content for token in added], firsts)


def _parts(component: Any) -> list[dict[str, Any]]:
    """The settings of a normalizer or pre-tokenizer, or of each one in a sequence."""
    if component is None:
        return []
    settings = json.loads(component.__getstate__())
    return list(settings.get("pretokenizers", settings.get("normalizers", [settings])))


def _step(part: dict[str, Any]) -> str | None:
    """None for a step that only respells bytes."""
    match part:
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": text}}:
            return str(text).replace("\r", r"\r").replace("\n", r"\n")
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel" if part["use_regex"] else None
    return "Digits" if part["type"] == "Digits" else "unknown"
