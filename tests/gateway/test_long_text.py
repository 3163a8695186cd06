"""Text that is tokenized in windows has the tokens of the whole."""

import random

import pytest
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from disagg.common.rpc import CallError
from disagg.gateway import long_text, validation
from disagg.gateway.model_info import ModelInfo
from disagg.tokenizer.tokenizer import Piece, read_tokenizer
from disagg.v1.inference_pb2 import GenerateRequest
from tests.gateway.test_chat import write_tiktoken
from tests.support.tokenizer import with_tokenizer

UNITS = [
    *("the ", "don't ", "def f(x):\n    ", "a-", "a-b", "ab", " ", "\n", "\r\n", "\t", "-", "=="),
    *("1", "2024 ", "今天天气", "。", "का", "e\u0301", "\U0001f600", "<|user|>", "<|"),
]
WORDS = r"'t|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"


def text_of(rng, runs=40):
    """Long runs of one unit are where a token can depend on text far before it."""
    return "".join(rng.choice(UNITS) * rng.choice([1, 1, 2, 5, 301]) for _ in range(runs))


@pytest.fixture(scope="module", params=["words", "whole text"])
def tokenizer(request, tmp_path_factory):
    """BPE within the words of a pattern, as in GLM; and over all the text, as in SentencePiece."""
    trained, rng = Tokenizer(models.BPE()), random.Random(0)
    trained.normalizer = normalizers.NFC()
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if request.param == "words":
        split = pre_tokenizers.Split(Regex(WORDS), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        trained.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "</s>", "<|user|>"], max_token_length=40
    )
    trained.train_from_iterator([text_of(rng).replace("user", "resu") for _ in range(30)], trainer)
    trained.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    trained.save(str((folder := tmp_path_factory.mktemp("tokenizer")) / "tokenizer.json"))
    return read_tokenizer(folder)


@pytest.mark.parametrize("seed", range(20))
def test_windows_give_the_tokens_of_the_whole(tokenizer, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(long_text, "WINDOW", rng.randrange(300, 900))
    text, special = text_of(rng), bool(seed % 2)
    whole = tokenizer.encode(text, special).ids
    assert long_text.encode_text(tokenizer, text, special, 10**6).tolist() == whole
    rendered = "<|user|>".join(tokenizer.control.escape(text_of(rng, 10)) for _ in range(4))
    pieces = [Piece(rendered, True), Piece(text)]
    ids = list(long_text.encode_pieces(tokenizer, pieces, 10**6))
    assert ids == tokenizer.encode_pieces(pieces).ids
    assert ids.count(tokenizer.added["<|user|>"]) == 3


@pytest.fixture
def sized(checkpoint, tmp_path, monkeypatch):
    """The length of a text's prompt, and the sizes that the tokenizer was given."""
    monkeypatch.setattr(long_text, "WINDOW", 1000)
    tokenizer = Tokenizer.from_file(
        file := str(with_tokenizer(checkpoint("llama"), tmp_path) / "tokenizer.json")
    )
    tokenizer.add_tokens(["-x" * 15, "-" * 30])
    tokenizer.save(file)
    model_info, limits, sizes = ModelInfo.read(tmp_path, "tiny"), validation.Limits(258, 1500), []
    encode = model_info.tokenizer.encode
    model_info.tokenizer.encode = lambda text, add: sizes.append(len(text)) or encode(text, add)

    def length(text):
        return validation.make_job(GenerateRequest(text=text), model_info, limits).prompt_length

    return length, sizes


def test_text_that_cannot_fit_is_never_tokenized_whole(sized):
    length, sizes = sized
    with pytest.raises(CallError, match=r"prompt has over 200\d tokens; the limit is 1500"):
        length("x " * 22485)
    assert max(sizes) < 1300 and sum(sizes) < 7000
    assert length("-x" * 22485) == 1499  # as long, but it just fits
    assert length("-" * 44970) == 1499  # and so does one with no place for a cut


def test_a_word_past_the_limit_is_refused_untokenized(sized, monkeypatch):
    length, sizes = sized
    monkeypatch.setattr(long_text, "MAX_UNBROKEN_BYTES", 5000)
    with pytest.raises(CallError, match="over 5000 bytes with no word's end"):
        length("x" * 6001)
    assert not sizes


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Byte-level BPE with no normalizer, whose tokens spell exactly a text's bytes."""
    trained, rng = Tokenizer(models.BPE()), random.Random(0)
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<|user|>"], initial_alphabet=alphabet, max_token_length=9
    )
    trained.train_from_iterator([text_of(rng) for _ in range(5)], trainer)
    trained.save(str((folder := tmp_path_factory.mktemp("plain")) / "tokenizer.json"))
    return read_tokenizer(folder)


def test_boundaries_never_outnumber_tokens(plain, tokenizer):
    rng = random.Random(0)
    for text in [text_of(rng, 5) for _ in range(200)]:
        for written in (text, plain.control.escape(text)):
            assert plain.token_boundaries(written) < len(
                plain.encode_pieces([Piece(written, True)])
            )
    assert plain.token_boundaries("qwqw") == 3
    assert tokenizer.token_boundaries("qwqw") == 0  # its normalizer may change the bytes


def test_a_text_far_past_the_context_is_refused_from_its_boundaries(plain, monkeypatch):
    monkeypatch.setattr(long_text, "SAMPLED_FROM", 1000)
    monkeypatch.setattr(long_text, "_windows", None)
    with pytest.raises(CallError, match="has over 49999 tokens; the limit is 9000"):
        long_text.encode_text(plain, "qw" * 25_000, False, 9000)


def test_only_a_likely_refusal_is_turned_away_while_another_is_counted(plain, monkeypatch):
    monkeypatch.setattr(long_text, "SAMPLED_FROM", 1000)
    pieces = [Piece("qw " * 1000), Piece("zq " * 2000)]
    with long_text._one_likely_refusal:
        assert len(long_text.encode_pieces(plain, pieces, 9500)) == 9000
        with pytest.raises(CallError, match="another such is being counted"):
            long_text.encode_pieces(plain, pieces, 8500)


def test_tiktoken_keeps_its_own_cuts(tmp_path, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 500)
    tokenizer, text = read_tokenizer(write_tiktoken(tmp_path)), text_of(random.Random(1))
    whole = tokenizer.encode(text, False).ids
    assert long_text.encode_text(tokenizer, text, False, len(whole)).tolist() == whole
    with pytest.raises(CallError, match="has over"):
        long_text.encode_text(tokenizer, text, False, len(text) // 7)
