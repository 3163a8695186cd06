"""Version 1 of the disk tier's format, which every later release must read. Never change these
values: a new format gets a new version, and tests of its own."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

from disagg.kv_cache.disk import DiskStore
from disagg.kv_cache.moves import Kind
from tests.support.engines import empty_the_device, make_engine, request, run

FINGERPRINT, KEY = bytes(range(32)), bytes(range(32, 64))
FILE = bytes.fromhex(
    "4449534147474b56" "01000000" "01000000"  # magic, version, kind
    f"{FINGERPRINT.hex()}{KEY.hex()}"
    "0500000000000000" "2154f7c7eef574f4"  # the payload's length, and the checksum
    "0102030405"
)  # fmt: skip


def test_a_file_of_version_1_is_read_and_written(tmp_path):
    (folder := tmp_path / "v1-0001020304050607-decode-0").mkdir()
    (file := folder / f"{KEY.hex()}.state").write_bytes(FILE)
    store, payload = DiskStore(tmp_path, "decode", FINGERPRINT, (9, 5)), np.zeros(5, np.uint8)
    assert store.scan() == [(Kind.STATE, KEY)]
    assert store.read(Kind.STATE, [KEY], payload[None]) == [0]
    assert payload.tolist() == [1, 2, 3, 4, 5]
    file.unlink()
    assert store.write(Kind.STATE, KEY, payload) and file.read_bytes() == FILE
    (folder / "torn").touch()
    assert store.scan() == [(Kind.STATE, KEY)] and (folder / "torn").exists()  # not ours


def fixed_checkpoint(folder):
    """Two layers of Llama, whose files depend on no library's version."""
    config = dict(
        model_type="llama", hidden_size=16, intermediate_size=16, num_hidden_layers=2,
        num_attention_heads=1, num_key_value_heads=1, vocab_size=16, tie_word_embeddings=True,
    )  # fmt: skip
    matrices = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    shapes = {"embed_tokens": (16, 16), "norm": (16,)}
    for n in range(2):
        shapes |= {f"layers.{n}.{name}": (16, 16) for name in matrices}
        shapes |= {f"layers.{n}.{x}_layernorm": (16,) for x in ("input", "post_attention")}
    tensors = {f"model.{name}.weight": torch.full(shape, 0.25) for name, shape in shapes.items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_names_and_the_order_of_a_payload_are_those_of_version_1(tmp_path):
    """The folder's name has the model's fingerprint, and the file's is the page's hash."""
    root = tmp_path / "cache"
    engine = make_engine(fixed_checkpoint(tmp_path / "model"), prefix_cache_dir=str(root))
    run(engine, [request([*range(16), 0], 1, salt="tenant")])
    values = torch.arange(4 * 256, dtype=torch.float32).view(2, 2, 256)  # [parts, layers, a page]
    engine.settle()
    (file,) = root.glob("*/*")
    assert str(file.relative_to(root)) == (
        "v1-a0001897238a343e-decode-0/"
        "e22319085271e022a64a470dac1045532c710551526c6a872bea77fbf934b762.page"
    )

    engine.close()
    file.unlink()
    engine = make_engine(tmp_path / "model", prefix_cache_dir=str(root))
    pages, cache = engine.scheduler.pages, engine.runner.cache
    assert [p.part.name for p in cache.layout.parts] == ["keys", "values"]
    assert [p.unit_shape for p in cache.layout.parts] == [(16, 1, 16)] * 2
    (page,) = pages.take(1)
    for tensor, part in zip(cache.tensors, values, strict=True):
        tensor[:, page] = part.view_as(tensor[:, page])
    pages.publish({bytes.fromhex(file.stem): page})
    pages.release([page])
    empty_the_device(engine)
    assert file.read_bytes()[96:] == values.numpy().astype("<f4").tobytes()
