"""Kimi-K3, which transformers lacks: a plain, uncached fp64 forward, written from the published
description and sharing no code with the product, and a tiny checkpoint for it.

The checkpoint is whatever the forward reads. Its names and keys are those of vLLM 0.35's loader.
"""

import json
import zlib
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

KDA = dict(
    kda_layers=[1, 2, 4],
    full_attn_layers=[3, 5],
    num_heads=4,
    head_dim=16,
    short_conv_kernel_size=4,
    gate_lower_bound=-5.0,
    use_full_rank_gate=True,
)
TEXT = dict(
    model_type="kimi_linear",
    vocab_size=256,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=5,
    num_attention_heads=4,
    num_key_value_heads=4,
    max_position_embeddings=1024,
    rms_norm_eps=1e-5,
    tie_word_embeddings=False,
    linear_attn_config=KDA,
    q_lora_rank=48,
    kv_lora_rank=32,
    qk_nope_head_dim=16,
    qk_rope_head_dim=8,
    v_head_dim=24,
    mla_use_nope=True,
    mla_use_output_gate=True,
    first_k_dense_replace=1,
    moe_layer_freq=1,
    moe_intermediate_size=32,
    num_experts=8,
    num_experts_per_token=3,
    num_shared_experts=2,
    num_expert_group=1,
    topk_group=1,
    topk_method="noaux_tc",
    use_grouped_topk=True,
    moe_renormalize=True,
    moe_router_activation_func="sigmoid",
    routed_scaling_factor=1.0,
    routed_expert_hidden_size=32,
    latent_moe_use_norm=True,
    hidden_act="situ",
    # Far under the released 4 and 25, so that both bend values of this size.
    activation_situ_beta=1.5,
    activation_situ_linear_beta=2.5,
    attn_res_block_size=2,
    num_nextn_predict_layers=0,
)
A_LOG_PADDING = 2


class Forward:
    """`weight(name, *shape)` gives a tensor in fp64. Called as transformers' models are."""

    def __init__(self, config, weight):
        self.c, self.weight = SimpleNamespace(**config), weight

    def __call__(self, input_ids, use_cache):
        c = self.c
        total = self.weight("model.embed_tokens.weight", c.vocab_size, c.hidden_size)[input_ids[0]]
        bank = []
        for layer in range(c.num_hidden_layers):
            at = f"model.layers.{layer}."
            x = self.norm(at + "input_layernorm", self.read(at + "self_attention", bank, total))
            if layer % c.attn_res_block_size == 0:
                bank, total = [*bank, total], 0
            mixer = self.kda if layer + 1 in c.linear_attn_config["kda_layers"] else self.mla
            total = total + mixer(at + "self_attn.", x)
            x = self.norm(at + "post_attention_layernorm", self.read(at + "mlp", bank, total))
            if layer < c.first_k_dense_replace:
                total = total + self.mlp(at + "mlp.", x, c.intermediate_size)
            else:
                total = total + self.moe(at + "block_sparse_moe.", x)
        hidden = self.read("model.output_attn", bank, total)
        logits = self.linear("lm_head", self.norm("model.norm", hidden), c.vocab_size)
        return SimpleNamespace(logits=logits[None], hidden=hidden)

    def hidden(self, tokens):
        return self(torch.tensor([tokens]), use_cache=False).hidden

    def draft(self, following, hidden):
        """The draft layer's hidden states and logits. It takes them before any final norm."""
        c, at = self.c, f"model.layers.{self.c.num_hidden_layers}."
        embedded = self.weight("model.embed_tokens.weight", c.vocab_size, c.hidden_size)[following]
        x = torch.cat([self.norm(at + "enorm", embedded), self.norm(at + "hnorm", hidden)], 1)
        x = self.linear(at + "eh_proj", x, c.hidden_size)
        x = x + self.mla(at + "self_attn.", self.norm(at + "input_layernorm", x))
        x = x + self.moe(at + "block_sparse_moe.", self.norm(at + "post_attention_layernorm", x))
        return x, self.linear("lm_head", self.norm(at + "shared_head.norm", x), c.vocab_size)

    def linear(self, name, x, outputs):
        return x @ self.weight(f"{name}.weight", outputs, x.shape[-1]).T

    def norm(self, name, x):
        mean_square = x.square().mean(-1, keepdim=True)
        gain = self.weight(f"{name}.weight", x.shape[-1])
        return x / (mean_square + self.c.rms_norm_eps).sqrt() * gain

    def read(self, name, bank, total):
        candidates = torch.stack([*bank, total])
        logits = self.linear(f"{name}_res_proj", self.norm(f"{name}_res_norm", candidates), 1)
        return (logits.softmax(0) * candidates).sum(0)

    def kda(self, at, x):
        kda = SimpleNamespace(**self.c.linear_attn_config)
        heads, dim, taps = kda.num_heads, kda.head_dim, kda.short_conv_kernel_size

        def convolved(name):
            inputs = F.pad(self.linear(f"{at}{name}_proj", x, heads * dim), (0, 0, taps - 1, 0))
            kernel = self.weight(f"{at}{name}_conv1d.weight", heads * dim, 1, taps)[:, 0]
            return F.silu((inputs.unfold(0, taps, 1) * kernel).sum(-1)).view(-1, heads, dim)

        q, k, v = map(convolved, "qkv")
        q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        z = self.linear(at + "f_b_proj", self.linear(at + "f_a_proj", x, dim), heads * dim)
        z = (z + self.weight(at + "dt_bias", heads * dim)).view(-1, heads, dim)
        rate = self.weight(at + "A_log", heads + A_LOG_PADDING)[:heads, None].exp()
        decay = (kda.gate_lower_bound * (rate * z).sigmoid()).exp()
        beta = self.linear(at + "b_proj", x, heads).sigmoid()
        state, outputs = x.new_zeros(heads, dim, dim), []
        for t in range(len(x)):
            state = decay[t, :, :, None] * state
            error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            outputs.append(torch.einsum("hkv,hk->hv", state, q[t]) / dim**0.5)
        out = self.norm(at + "o_norm", torch.stack(outputs)).flatten(1)
        return self.gated_output(at, out, x)

    def mla(self, at, x):
        c, heads = self.c, self.c.num_attention_heads
        nope, shared, rank = c.qk_nope_head_dim, c.qk_rope_head_dim, c.kv_lora_rank
        q = self.norm(at + "q_a_layernorm", self.linear(at + "q_a_proj", x, c.q_lora_rank))
        q = self.linear(at + "q_b_proj", q, heads * (nope + shared)).view(len(x), heads, -1)
        compressed = self.linear(at + "kv_a_proj_with_mqa", x, rank + shared)
        latent = self.norm(at + "kv_a_layernorm", compressed[:, :rank])
        expanded = self.linear(at + "kv_b_proj", latent, heads * (nope + c.v_head_dim))
        k, v = expanded.view(len(x), heads, -1).split([nope, c.v_head_dim], -1)
        k = torch.cat([k, compressed[:, None, rank:].expand(-1, heads, -1)], -1)
        scores = torch.einsum("thd,shd->hts", q, k) / (nope + shared) ** 0.5
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        out = torch.einsum("hts,shd->thd", scores.masked_fill(future, -torch.inf).softmax(-1), v)
        return self.gated_output(at, out.flatten(1), x)

    def gated_output(self, at, out, x):
        gate = self.linear(at + "g_proj", x, out.shape[1]).sigmoid()
        return self.linear(at + "o_proj", out * gate, self.c.hidden_size)

    def mlp(self, at, x, width, names=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self.linear(at + name, x, width) for name in names[:2])
        beta, linear_beta = self.c.activation_situ_beta, self.c.activation_situ_linear_beta
        if linear_beta is not None:
            up = linear_beta * (up / linear_beta).tanh()
        return self.linear(
            at + names[2], beta * (gate / beta).tanh() * gate.sigmoid() * up, x.shape[1]
        )

    def moe(self, at, x):
        c, width = self.c, self.c.moe_intermediate_size
        scores = self.linear(at + "gate", x, c.num_experts).sigmoid()
        standing = scores + self.weight(at + "gate.e_score_correction_bias", c.num_experts)
        chosen = standing >= standing.topk(c.num_experts_per_token).values[:, -1:]
        shares = scores * chosen / (scores * chosen).sum(1, keepdim=True) * c.routed_scaling_factor
        latent = self.linear(at + "routed_expert_down_proj", x, c.routed_expert_hidden_size)
        mixture = sum(
            shares[:, e, None] * self.mlp(f"{at}experts.{e}.", latent, width, ("w1", "w3", "w2"))
            for e in range(c.num_experts)
        )
        if c.latent_moe_use_norm:
            mixture = self.norm(at + "routed_expert_norm", mixture)
        shared = self.mlp(at + "shared_experts.", x, width * c.num_shared_experts)
        return self.linear(at + "routed_expert_up_proj", mixture, c.hidden_size) + shared


def _draw(name, shape):
    z = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if name.endswith("dt_bias"):
        return z - 3.0
    if name.endswith(("A_log", "conv1d.weight", "bias")):
        return z * (0.1 if name.endswith("bias") else 0.4)
    if len(shape) == 1:
        return 1.0 + 0.2 * z
    gain = 2.0 if name.endswith(("lm_head.weight", "q_b_proj.weight")) else 1.0
    return z if "embed_tokens" in name else z * gain * shape[-1] ** -0.5


def make(folder, text_only=False, **overrides):
    """As released, inside a vision-language wrapper, or else as a bare `kimi_linear`."""
    text, tensors, folder = TEXT | overrides, {}, Path(folder)
    prefix = "" if text_only else "language_model."

    def drawn(name, *shape):
        return tensors.setdefault(prefix + name, _draw(name, shape)).double()

    forward = Forward(text, drawn)
    hidden = forward.hidden([0])
    if text["num_nextn_predict_layers"]:
        forward.draft([0], hidden)
    config = text
    if not text_only:
        config = dict(model_type="kimi_k3", text_config=text, vision_config={})
        tensors |= {f"{x}.weight": torch.ones(2) for x in ("vision_tower.norm", "mm_projector.0")}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | dict(dtype="float32")))
    return folder


def load(folder):
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("language_model."): x.double() for name, x in tensors.items()}
    return Forward(config.get("text_config", config), lambda name, *shape: tensors[name])
