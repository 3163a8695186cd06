"""Log-probabilities from transformers' own model classes, for `disagg verify`."""

import gc
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

from disagg.common.errors import DisaggError
from disagg.models.loader import dequantized_tensors

# transformers' sparse attention is dense under a mask, so a long prompt goes in pieces.
PIECE_TOKENS = 1024


@torch.inference_mode()
def oracle_logprobs(
    folder: Path, scored: Sequence[tuple[list[int], np.ndarray]], device: str, dtype: str
) -> np.ndarray:
    """Reference log-probabilities of `ids` [n, k] after the last n tokens, for each pair."""
    model, results = _load(folder, device, dtype), []
    for tokens, ids in scored:
        cache: dict[str, object] = {}
        kept = []
        for piece in torch.tensor([tokens], device=device).split(PIECE_TOKENS, 1):
            output = model(piece, use_cache=True, logits_to_keep=len(ids), **cache)
            name = "cache" if "cache" in output else "past_key_values"  # its name in 5.17
            cache = {name: output[name]}
            kept.append(output.logits[0].float())
        logprobs = torch.cat(kept)[-len(ids) :].log_softmax(-1).cpu().numpy()
        results.append(np.take_along_axis(logprobs, ids, 1))
    del model, output, cache
    gc.collect()  # the next precision needs the memory
    return np.concatenate(results)


def _load(folder: Path, device: str, dtype: str) -> "transformers.PreTrainedModel":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    loader = transformers.AutoModelForCausalLM
    if config.model_type == "glm5_next":  # it has no causal-LM class
        loader = transformers.Glm5NextForConditionalGeneration
    direct = device if importlib.util.find_spec("accelerate") else None  # spares host memory
    # transformers' own readers need more packages, and one takes partial blocks for smaller ones.
    tensors = dequantized_tensors(folder, getattr(torch, dtype))
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    if tensors is not None and loader is transformers.AutoModelForCausalLM:
        loader = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, info = loader.from_pretrained(
        folder if tensors is None else None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        device_map=direct,
        output_loading_info=True,
    )
    if missing := sorted(name for name in info["missing_keys"] if "visual." not in name):
        raise DisaggError(f"transformers cannot load this checkpoint: it lacks {missing[0]}")
    return model.to(device).eval()
