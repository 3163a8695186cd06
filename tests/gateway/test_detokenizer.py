import random

import pytest
from tokenizers import Tokenizer, decoders, models

from disagg.tokenizer.detokenizer import Detokenizer, StopFilter
from disagg.tokenizer.tokenizer import Vocabulary
from tests.support.tokenizer import write_tokenizer


def pieces(vocabulary, prompt, tokens):
    detokenizer = Detokenizer(vocabulary, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_only_whole_characters_stream(tmp_path):
    vocabulary = Vocabulary(write_tokenizer(tmp_path) / "tokenizer.json")
    assert pieces(vocabulary, b"x", "a€b".encode()) == ["a", "", "", "€", "b", ""]


def test_any_bytes_join_to_the_whole_decode(tmp_path):
    vocabulary, rng = Vocabulary(write_tokenizer(tmp_path) / "tokenizer.json"), random.Random(0)
    alphabet = list("a é€😀".encode())
    for _ in range(500):
        prompt, tokens = rng.choices(alphabet, k=5), rng.choices(alphabet, k=rng.randrange(12))
        assert "".join(pieces(vocabulary, prompt, tokens)) == vocabulary.decode(tokens)


def test_spaces_survive_the_prompt_and_special_tokens(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"▁the": 0, "▁cat": 1, "s": 2}, "s"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocabulary = Vocabulary(tmp_path / "tokenizer.json")
    assert "".join(pieces(vocabulary, [0], [1, 2, 3, 99, 0])) == " cats the"


@pytest.mark.parametrize("seed", range(5))
def test_stop_strings_wherever_the_text_is_cut(seed):
    rng = random.Random(seed)
    for _ in range(300):
        text = "".join(rng.choices("abc", k=14))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2)]
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        stream, shown, rest = StopFilter(stops), "", text
        while rest and not stream.stopped:
            cut = rng.randint(0, 4)
            shown, rest = shown + stream.push(rest[:cut]), rest[cut:]
        assert stream.stopped == bool(ends)
        assert shown + stream.flush() == (text[: min(ends)[1]] if ends else text)
