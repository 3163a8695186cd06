"""Incremental detokenization and stop strings."""

import random

import pytest
import tokenizers

from disagg.tokenizer.detokenizer import Detokenizer, StopFilter
from disagg.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizer import write_tokenizer


def pieces(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_only_whole_characters_stream(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path) / "tokenizer.json")
    assert pieces(tokenizer, b"x", "a€b".encode()) == ["a", "", "", "€", "b", ""]


def test_any_bytes_join_to_the_whole_decode(tmp_path):
    tokenizer, rng = Tokenizer(write_tokenizer(tmp_path) / "tokenizer.json"), random.Random(0)
    alphabet = list("a é€😀".encode())
    for _ in range(500):
        prompt, tokens = rng.choices(alphabet, k=5), rng.choices(alphabet, k=rng.randrange(12))
        assert "".join(pieces(tokenizer, prompt, tokens)) == tokenizer.decode(tokens)


def test_replacement_characters_and_invalid_bytes_are_not_held_back(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path) / "tokenizer.json")
    assert pieces(tokenizer, b"x", "\ufffd".encode() * 99) == ["", "", "\ufffd"] * 99 + [""]
    assert pieces(tokenizer, b"x", b"\xff" * 99) == ["\ufffd"] * 99 + [""]


def test_byte_fallback_tokens_join_into_characters(tmp_path):
    vocabulary = {"▁a": 0, "<0xC3>": 1, "<0xA9>": 2}
    words = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    decoders = tokenizers.decoders
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    words.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    words.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    assert pieces(tokenizer, [], [0, 1, 2, 0]) == ["a", "", "é", " a", ""]


def test_spaces_survive_the_prompt_and_special_tokens(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁the": 0, "▁cat": 1, "s": 2}, "s"))
    words.decoder = tokenizers.decoders.Metaspace()
    words.add_special_tokens(["<pad>"])
    words.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    assert "".join(pieces(tokenizer, [0], [1, 2, 3, 99, 0])) == " cats the"


@pytest.mark.parametrize("seed", range(5))
def test_stop_strings_wherever_the_text_is_cut(seed):
    rng = random.Random(seed)
    for _ in range(300):
        text = "".join(rng.choices("abc", k=14))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2)]
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        stream, shown, rest = StopFilter(stops), "", text
        while rest and not stream.matched:
            cut = rng.randint(0, 4)
            shown, rest = shown + stream.push(rest[:cut]), rest[cut:]
        assert stream.matched == (text[min(ends)[1] : min(ends)[0]] if ends else "")
        assert shown + stream.flush() == (text[: min(ends)[1]] if ends else text)
