"""A tokenizer for the tiny models: token n is the byte n."""

import json
import shutil

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

END = 256
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role not in ['user', 'system'] %}{{ raise_exception('no role ' + m.role) }}{% endif %}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


def with_end_token(checkpoint, folder, family, markers=(), template=TEMPLATE):
    """A model of 288 ids. The bytes are followed by its end, then by these special tokens."""
    with_tokenizer(checkpoint(family, vocab_size=288), folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<end>", *markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def with_tokenizer(checkpoint, folder):
    return write_tokenizer(shutil.copytree(checkpoint, folder, dirs_exist_ok=True))
