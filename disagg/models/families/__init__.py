"""How each model_type wires the shared layers."""

from disagg.models.families import deepseek, glm5_next, kimi_linear, ling, llama, qwen_hybrid

FAMILIES = {
    "bailing_hybrid": ling.LING,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "deepseek_v32": deepseek.DEEPSEEK_V32,
    "glm5_next": glm5_next.GLM5_NEXT,
    "glm_moe_dsa": deepseek.GLM_MOE_DSA,
    "kimi_k2": deepseek.DEEPSEEK_V3,
    "kimi_k25": deepseek.DEEPSEEK_V3,
    "kimi_k3": kimi_linear.KIMI_K3,
    "kimi_linear": kimi_linear.KIMI_LINEAR,
    "llama": llama.LLAMA,
    "qwen3": llama.QWEN3,
    "qwen3_5": qwen_hybrid.QWEN3_5,
    "qwen3_5_moe": qwen_hybrid.QWEN3_5_MOE,
    "qwen3_moe": llama.QWEN3_MOE,
    "qwen3_next": qwen_hybrid.QWEN3_NEXT,
}
