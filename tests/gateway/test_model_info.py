"""Model info as a sidecar receives it."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from disagg.gateway.model_info import ModelInfo, pack_model_files

TEXT = "the cat sat on the mat, 猫 and the #version of the hat " * 4


@pytest.mark.parametrize("spaces", [False, True], ids=["byte level", "spaces within tokens"])
def test_packed_model_info_tokenizes_as_its_folder_does(tmp_path, spaces):
    tokenizer = Tokenizer(models.BPE())
    if not spaces:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=50, show_progress=False))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "llama", "eos_token_id": 3}')
    packed = pack_model_files(tmp_path, "tiny")
    model_info, expected = ModelInfo.unpack(packed), tokenizer.encode(TEXT).ids
    assert model_info.tokenizer.encode(TEXT, True).ids == expected and len(expected) < len(TEXT) / 2
    assert (model_info.name, model_info.end_tokens) == ("tiny", {3})
    assert (b'"merges":[[' in packed.files["tokenizer.json"]) == spaces
    assert (
        pack_model_files(tmp_path, "tiny").digest
        == packed.digest
        != pack_model_files(tmp_path, "b").digest
    )
