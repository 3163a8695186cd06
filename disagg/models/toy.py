"""Writes a tiny random KDA + sparse-MLA checkpoint, by building one and noting what it reads."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from disagg.models.loader import read_family
from disagg.models.scope import Scope
from disagg_kernels.backends import Kernels

_TEXT = dict(
    vocab_size=512,
    pad_token_id=None,
    max_position_embeddings=2048,
    hidden_size=64,
    num_hidden_layers=4,
    layer_types=["linear_attention", "deepseek_sparse_attention"] * 2,
    linear_attn_config=dict(num_heads=2, head_dim=32),
    num_attention_heads=4,
    num_key_value_heads=4,
    q_lora_rank=48,
    kv_lora_rank=32,
    qk_nope_head_dim=16,
    v_head_dim=16,
    index_topk=32,
    index_kpool=4,
    index_n_heads=32,  # with few, ReLU leaves scores tied at zero, and ties break differently
    index_head_dim=16,
    mlp_layer_types=["dense"] + ["sparse"] * 3,
    intermediate_size=96,
    moe_intermediate_size=32,
    n_routed_experts=8,
    num_experts_per_tok=2,
)
# Without this, transformers would build the full-size vision tower.
_VISION = dict(depth=1, hidden_size=16, num_heads=2, intermediate_size=16, out_hidden_size=64)
_CONFIG = dict(model_type="glm5_next", text_config=_TEXT, vision_config=_VISION)


class _RandomTensors:
    def __init__(self) -> None:
        self.drawn: dict[str, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)

    def has(self, prefix: str) -> bool:
        return prefix == "model.language_model"

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self.drawn[name].shape)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.randn(shape, generator=self._generator)
        if name.endswith("dt_bias"):
            tensor -= 3  # long memories, so that a lost state would show
        elif name.endswith("norm.weight"):
            tensor = 1 + tensor / 5
        elif "embed_tokens" not in name:
            tensor *= max(shape[-1], 16) ** -0.5
        self.drawn[name] = tensor[:, None] if "conv1d" in name else tensor
        return tensor


def write_toy_model(folder: Path) -> None:
    source, cpu = _RandomTensors(), torch.device("cpu")
    family, config = read_family(_CONFIG)
    family.build(Scope(source, Kernels(cpu), cpu, torch.float32), config)
    save_file(source.drawn, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_CONFIG, indent=2))
