"""Loads Kimi's tiktoken vocabulary without running the checkpoint's code."""

import base64
from pathlib import Path
from typing import TYPE_CHECKING

from disagg.common import hub
from disagg.common.errors import ModelError

if TYPE_CHECKING:
    from tiktoken import Encoding

FILE = "tiktoken.model"
_RESERVED_TOKENS = 256  # they follow the ranks; tokenizer_config.json names some

# How text is split before merging: Han apart from all else, and words at a change of case.
_UPPER, _LOWER = (
    rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (f"{_LEAD}{word}{_CONTRACTION}" for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
_OTHERS = r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"
_PATTERN = "|".join([r"\p{Han}+", *_WORDS, *_OTHERS])


def read_encoding(folder: Path) -> "Encoding":
    from tiktoken import Encoding  # only these checkpoints pay for it

    settings = hub.read_json(folder / "tokenizer_config.json", optional=True)
    try:
        lines = map(bytes.split, filter(None, (folder / FILE).read_bytes().splitlines()))
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        added = settings.get("added_tokens_decoder", {})
        reserved = range(len(ranks), len(ranks) + _RESERVED_TOKENS)
        names = {number: f"<|reserved_token_{number}|>" for number in reserved}
        names |= {int(number): token["content"] for number, token in added.items()}
    except (OSError, ValueError, KeyError) as error:
        raise ModelError(f"cannot read {folder / FILE}: {error}") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or len(ranks) < 256:
        raise ModelError(f"cannot read {folder / FILE}: some of its ranks are missing")
    special = {name: number for number, name in names.items()}
    return Encoding("kimi", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens=special)
