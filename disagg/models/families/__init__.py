"""How each model_type wires the shared layers."""

from disagg.models.families import deepseek, glm5_next, kimi_linear, llama

FAMILIES = {
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "deepseek_v32": deepseek.DEEPSEEK_V32,
    "glm5_next": glm5_next.GLM5_NEXT,
    "glm_moe_dsa": deepseek.GLM_MOE_DSA,
    "kimi_k3": kimi_linear.KIMI_K3,
    "kimi_linear": kimi_linear.KIMI_LINEAR,
    "llama": llama.LLAMA,
    "qwen3": llama.QWEN3,
}
