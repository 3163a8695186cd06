"""Compares a fleet's log-probabilities with its own colocated run's, and with transformers'."""

import importlib.util
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from disagg.common import hub
from disagg.common.overlay import overlay, with_overrides
from disagg.common.settings import ServeConfig
from disagg.launcher.service import run_service
from disagg.v1.controller_pb2 import Endpoint
from disagg.verify.runs import NEW_TOKENS, Run, run_both_ways

TOLERANCE = 1e-3
# In bf16, the mean error may be this many times that of transformers in bf16.
BF16_FACTOR = 1.5
# A model with a context this short gets a smaller chunk, so that a prompt can span two.
SHORT_CONTEXT = 8192
_KIMI_K3_KEYS = (
    "attn_res_block_size",
    "gate_lower_bound",
    "mla_use_output_gate",
    "routed_expert_hidden_size",
    "use_full_rank_gate",
)


class Check(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "MISMATCH"
        return f"{verdict:9}{self.name}: {self.error:.3g} (limit {self.limit:.3g})"


def run_verification(config: ServeConfig) -> bool:
    """Starts a service, prints each check, and returns whether all passed."""
    config, folder = hub.pin(config)
    document = with_overrides(hub.read_json(folder / "config.json"), config.hf_overrides)
    text = document.get("text_config") or document
    top_k = text.get("index_topk") or 0
    if config.chunk_size is None and text.get("max_position_embeddings", math.inf) <= SHORT_CONTEXT:
        config = replace(config, chunk_size=max(1, text["max_position_embeddings"] // 16))
    config = replace(config, no_prefix_cache=True)  # or the second run would reuse the first
    worker, split, colocated = run_service(config, partial(run_both_ways, top_k=top_k))
    lengths = ", ".join(str(len(run.prompt)) for run in colocated)
    print(f"{worker.dtype} on {worker.device}; prompts of {lengths} tokens, {NEW_TOKENS} new each")

    checks = []
    if split:
        untransferred = sum(len(run.prompt) - run.transferred_tokens for run in split)
        gap = largest_gap(split, colocated)
        checks.append(Check("prompt tokens that were not transferred", untransferred, 0))
        checks.append(Check("against the colocated run, largest error", gap, TOLERANCE))
    else:
        print("the GPUs hold only one worker, so no KV transfer was checked")
    if lacking := transformers_lacks(document):
        print(f"transformers lacks {lacking}, so it was not compared")
    elif importlib.util.find_spec("transformers"):
        rounded = config.kv_cache_dtype != "auto" or bool(config.quantization)
        rounded |= _rounds_inputs(document, worker)
        with overlay(folder, config.hf_overrides) as files:
            runs = split or colocated
            checks += against_transformers(files, [runs], worker.device, worker.dtype, rounded)
    else:
        print("transformers is not installed (the `verify` extra), so it was not compared")
    for check in checks:
        print(check)
    if not checks:
        print("nothing was compared")
    return bool(checks) and all(check.passed for check in checks)


def transformers_lacks(document: Mapping[str, Any]) -> str | None:
    """The model's name if transformers cannot run it: its kimi_linear ignores Kimi-K3's keys."""
    text = document.get("text_config") or document
    settings = {**text, **(text.get("linear_attn_config") or {})}
    extended = any(map(settings.get, _KIMI_K3_KEYS)) or text.get("hidden_act") == "situ"
    name = document.get("model_type")
    return "Kimi-K3" if name == "kimi_k3" or (name == "kimi_linear" and extended) else None


def _rounds_inputs(document: Mapping[str, Any], worker: Endpoint) -> bool:
    """Whether fp8 weights may meet fp8 inputs. transformers is given the weights dequantized."""
    from disagg.models.loader import read_family
    from disagg.models.quantization.scheme import read_scheme

    in_fp8 = any(not found.four_bit for found in read_scheme(read_family(document)[1]).targets)
    return in_fp8 and worker.device == "cuda" and worker.dtype != "float32"


def largest_gap(ours: list[Run], theirs: list[Run]) -> float:
    """The largest log-probability difference, up to and including the first differing token."""
    gaps = []
    for a, b in zip(ours, theirs, strict=True):
        parted = np.flatnonzero(np.not_equal(a.tokens, b.tokens))
        steps = parted[0] + 1 if len(parted) else len(a.tokens)
        for step in range(steps):
            other = dict(zip(b.top_ids[step], b.top_logprobs[step], strict=True))
            # A token that the other run did not list is at most as likely as its last one.
            listed = [other.get(token, b.top_logprobs[step, -1]) for token in a.top_ids[step]]
            gaps.append(np.abs(a.top_logprobs[step] - listed).max())
    return float(np.max(gaps))


def against_transformers(
    folder: Path, groups: list[list[Run]], device: str, dtype: str, rounded: bool = False
) -> list[Check]:
    """Compares each group of runs with transformers, which is given the tokens that they chose.
    transformers has no 8-bit path, so the error of a `rounded` run is reported with no limit."""
    from disagg.verify.reference import oracle_logprobs

    runs = [run for group in groups for run in group]
    scored = [([*run.prompt, *run.tokens[:-1]], run.top_ids) for run in runs]
    ends = np.cumsum([sum(len(run.tokens) for run in group) for group in groups])[:-1]
    exact = oracle_logprobs(folder, scored, device, "float32")
    ours = np.split(np.abs(np.concatenate([run.top_logprobs for run in runs]) - exact), ends)
    if rounded:
        name = "8-bit rounding against fp32 transformers, mean error"
        return [Check(name, error.mean(), math.inf) for error in ours]
    if dtype == "float32":
        return [Check("against transformers, largest error", e.max(), TOLERANCE) for e in ours]
    theirs = np.split(np.abs(oracle_logprobs(folder, scored, device, dtype) - exact), ends)
    name = "against fp32 transformers, mean error (transformers in {}: {:.3g})"
    return [
        Check(name.format(dtype, their.mean()), our.mean(), BF16_FACTOR * their.mean())
        for our, their in zip(ours, theirs, strict=True)
    ]
