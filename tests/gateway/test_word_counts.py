"""Counting tokens by distinct words never gives more than the text has."""

import itertools
import random
from itertools import accumulate

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from disagg.common.rpc import CallError
from disagg.gateway import long_text
from disagg.tokenizer import words
from disagg.tokenizer.tokenizer import Piece, read_tokenizer

UNITS = [
    *(
        "a",
        "the",
        "s",
        "Z",
        "'",
        "'t",
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "-",
        "(",
        "):",
        "1",
    ),
    *("2024", "今天", "。", "\u0301", "\u0338", "\xa0", "\x1c", "\x00", "\U0001f600", "<", "|>"),
    *("<|user|>", "[gMASK]", "b_c", "_"),
]


def text_of(rng, units=300):
    return "".join(rng.choices(UNITS, k=units))


def pre_tokenizer(steps):
    def made(step):
        if step == "Digits":
            return pre_tokenizers.Digits(individual_digits=True)
        return pre_tokenizers.Split(Regex(step), "isolated")

    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in steps)
    return pre_tokenizers.Sequence([*(made(s) for s in steps if s != "ByteLevel"), as_bytes])


@pytest.fixture(scope="module", params=range(len(words.KNOWN_STEPS)))
def tokenizer(request, tmp_path_factory):
    trained, rng = Tokenizer(models.BPE()), random.Random(0)
    trained.normalizer = normalizers.NFC()
    trained.pre_tokenizer = pre_tokenizer(words.KNOWN_STEPS[request.param])
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    trained.train_from_iterator([text_of(rng) for _ in range(100)], trainer)
    trained.add_special_tokens(["<|user|>", AddedToken("[gMASK]", lstrip=True)])
    trained.add_tokens(["b_c", "a-"])
    trained.save(str((folder := tmp_path_factory.mktemp("words")) / "tokenizer.json"))
    return read_tokenizer(folder)


@pytest.mark.parametrize("steps", words.KNOWN_STEPS, ids=range(len(words.KNOWN_STEPS)))
def test_each_cut_keeps_the_pieces_of_every_short_text(steps):
    splitter = pre_tokenizer(steps)

    def pieces(text):
        return [piece for piece, _ in splitter.pre_tokenize_str(text)]

    kinds = ["", *"s'-1 \n\t\0今\u0301"]
    for far, near, after in itertools.product(kinds, repeat=3):
        cuts = [(far + near, " " + first + after) for first in "s'-"]
        cuts += [(far + "s", near + after)] if near.isascii() and near not in "s" else []
        for left, right in cuts:
            assert pieces(left + right) == pieces(left) + pieces(right), (left, right)


@pytest.mark.parametrize("control", [False, True])
def test_words_add_up_to_the_tokens_between_the_first_and_last(tokenizer, monkeypatch, control):
    def count(text):
        return [len(tokenizer.encode_pieces([Piece(text, control)]))]

    rng = random.Random(control)
    for _ in range(40):
        monkeypatch.setattr(words, "_MOST_DISTINCT", rng.choice([8, 1000]))
        text = " the" + text_of(rng) + tokenizer.control.escape(text_of(rng))
        assert [sum(tokenizer.words.counts([text + " the"], count))] == count(text)
        size = rng.randrange(20, 200)
        slices = [text[at : at + size] for at in range(0, len(text), size)]
        assert max(accumulate(tokenizer.words.counts(slices, count))) <= count(text)[0]


def test_a_text_just_past_the_context_is_refused_untokenized(tokenizer, monkeypatch):
    monkeypatch.setattr(long_text, "SAMPLED_FROM", 1000)
    monkeypatch.setattr(long_text, "_SAMPLE", 64)
    rng, sizes, encode = random.Random(0), [], tokenizer.encode
    text = "".join(rng.choices([" the", " s(the):", "\n    the", " Z'", "-the"], k=10_000))
    whole = encode(text, False).ids
    assert long_text.encode_text(tokenizer, text, False, len(whole)).tolist() == whole
    monkeypatch.setattr(tokenizer, "encode", lambda t, add: sizes.append(len(t)) or encode(t, add))
    with pytest.raises(CallError, match="has over"):
        long_text.encode_text(tokenizer, text, False, len(whole) - 50)
    assert sum(sizes) < len(text) / 4


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.add_tokens(["a b"]),
        lambda t: t.add_tokens([AddedToken("<x>", rstrip=True)]),
        lambda t: setattr(t, "normalizer", normalizers.Strip()),
        lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda t: setattr(t, "pre_tokenizer", pre_tokenizer([r"\w+ \w+"])),
        lambda t: setattr(t, "pre_tokenizer", None),
    ],
)
def test_other_tokenizers_are_not_counted_by_words(change):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer(["ByteLevel"])
    assert words.word_counter(tokenizer)
    change(tokenizer)
    assert words.word_counter(tokenizer) is None
