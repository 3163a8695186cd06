"""Tiny checkpoints with a draft (MTP) layer, and that layer's forward with no cache.

transformers has a model of it only for deepseek_v3. So the forward here joins transformers' own
attention and feed-forward, which it takes from a model that is one layer deeper.
"""

import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.oracle import tiny_models

# The embedding outweighs the blocks, and passes through the draft layer, so some drafts are right.
EMBEDDING_GAIN = 4.0
_PER_LAYER = ("layer_types", "indexer_types", "mlp_layer_types")
_EMBEDDING = re.compile(r"(embed_tokens|word_embeddings)\.weight$")
_QWEN = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}


def make(family, folder):
    """The checkpoint. Its folder `plain` has the model alone, and `deeper` the deeper one."""
    fields, is_qwen = tiny_models.ALL_FAMILIES[family], family.startswith("qwen")
    layers = fields.get("num_hidden_layers", 4)
    last = dict(zip(_PER_LAYER, ("deepseek_sparse_attention", "full", "sparse"), strict=True))
    deeper = {key: [*fields[key], last[key]] for key in _PER_LAYER if key in fields}
    if is_qwen or family == "bailing_hybrid":
        deeper = {key: [*x, 0] for key, x in fields.items() if key.endswith("_limit_list")}
        deeper["layer_types"] = ["linear_attention", "full_attention"] * 2 + ["full_attention"]
    tiny_models.make(family, folder / "deeper", num_hidden_layers=layers + 1, **deeper)
    plain = tiny_models.make(family, folder / "plain")

    tensors = {name: x.clone() for name, x in load_file(plain / "model.safetensors").items()}
    (embedding,) = (name for name in tensors if _EMBEDDING.search(name))
    tensors[embedding] *= EMBEDDING_GAIN
    at = _EMBEDDING.sub(f"layers.{layers}.", embedding)
    own = {
        name: x
        for name, x in load_file(folder / "deeper" / "model.safetensors").items()
        if name.startswith(at) and "hc_" not in name
    }
    for name in ("enorm", "hnorm", "shared_head.norm"):
        own[f"{at}{name}.weight"] = tiny_models.draw(f"{name}.weight", (64,), 0)
    join = tiny_models.draw("eh_proj.weight", (64, 128), 0)
    own[at + "eh_proj.weight"] = join + EMBEDDING_GAIN * torch.eye(64, 128)
    save_file(own, folder / "draft.safetensors")  # under DeepSeek's names, for Forward
    if is_qwen:
        own = {_as_qwen(name.removeprefix(at)): x for name, x in own.items()}
        own |= {name: x - 1 for name, x in own.items() if re.match(r"mtp\.(pre_|norm)", name)}
    elif family == "bailing_hybrid":
        own = {name.replace("shared_head.norm", "final_layernorm"): x for name, x in own.items()}
    save_file(tensors | own, folder / "model.safetensors", metadata={"format": "pt"})
    save_file(tensors, plain / "model.safetensors", metadata={"format": "pt"})

    config = json.loads((plain / "config.json").read_text())
    if family != "qwen3_next":  # whose release does not say that it has one
        key = "mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"
        config.get("text_config", config)[key] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _as_qwen(name):
    module = name.removesuffix(".weight")
    return f"mtp.{_QWEN[module]}.weight" if module in _QWEN else f"mtp.layers.0.{name}"


class Forward:
    def __init__(self, folder):
        self.model, self._deeper = (tiny_models.load(folder / x) for x in ("plain", "deeper"))
        self._layers = self._deeper.get_decoder().layers
        at, tensors = f"layers.{len(self._layers) - 1}.", load_file(folder / "draft.safetensors")
        self._own = {name.partition(at)[2]: x for name, x in tensors.items()}

    def hidden(self, tokens):
        """The model's, [tokens, hidden]."""
        decoder = self.model.get_decoder()
        return decoder(input_ids=torch.tensor([tokens]), use_cache=False).last_hidden_state[0]

    def draft(self, following, hidden):
        """The draft layer's hidden states, as it would be fed them, and its logits."""
        layer, ids = self._layers[-1], torch.tensor([following])
        embedded = self.model.get_input_embeddings()(ids)
        x = torch.cat([self._norm("enorm", embedded), self._norm("hnorm", hidden[None])], -1)
        x = x @ self._own["eh_proj.weight"].T
        given = self._attention_arguments(ids) | dict(hidden_states=layer.input_layernorm(x))
        x = x + layer.self_attn(**given)[0]
        x = self._norm("shared_head.norm", x + layer.mlp(layer.post_attention_layernorm(x)))[0]
        return x, self.model.lm_head(x)

    def _norm(self, name, x):
        eps = self.model.config.get_text_config().rms_norm_eps
        return F.rms_norm(x, x.shape[-1:], self._own[f"{name}.weight"], eps)

    def _attention_arguments(self, ids):
        """The mask and the rotation of a sequence this long."""
        seen = {}
        with self._layers[-1].self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True
        ):
            self._deeper(input_ids=ids, use_cache=False)
        return seen


@torch.no_grad()
def draft_logits(forward, tokens, depth):
    """[depth, vocabulary]: of each greedy draft after `tokens`."""
    following, hidden, rows = list(tokens[1:]), forward.hidden(tokens[:-1]), []
    for _ in range(depth):
        states, logits = forward.draft(following, hidden)
        rows.append(logits[-1])
        following, hidden = [*following, int(rows[-1].argmax())], torch.cat([hidden, states[-1:]])
    return torch.stack(rows)
