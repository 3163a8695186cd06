"""Compares a fleet's log-probabilities with its own colocated run's, and with transformers'."""

import importlib.util
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from disagg.common import hub
from disagg.common.overlay import overlay, with_overrides
from disagg.common.settings import ServeConfig
from disagg.launcher.service import run_service
from disagg.verify.check import Check, report
from disagg.verify.fleet import fleet_settings
from disagg.verify.runs import NEW_TOKENS, TOLERANCE, Run, run_both_ways


def run_verification(config: ServeConfig) -> bool:
    """Starts a service, prints each check, and returns whether all passed."""
    config, folder = hub.pin(config)
    document = with_overrides(hub.config_in(folder), config.hf_overrides)
    top_k = (document.get("text_config") or document).get("index_topk") or 0
    config = fleet_settings(config, document)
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
    if obstacle := _no_reference(document):
        print(f"{obstacle}, so it was not compared")
    else:
        from disagg.verify.oracle import check_model

        with overlay(folder, config.hf_overrides) as files:
            checks += check_model(files, config, split or colocated, worker.device, worker.dtype)
    if not checks:
        print("nothing was compared")
    return report(checks)


def _no_reference(document: Mapping[str, Any]) -> str | None:
    if not importlib.util.find_spec("transformers"):
        return "transformers is not installed (the `verify` extra)"
    from disagg.verify.reference_config import transformers_lacks

    lacking = transformers_lacks(document)
    return lacking and f"this version of transformers lacks {lacking}"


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
    A `rounded` run is allowed the error of fp8 weights, inputs and KV cache together."""
    from disagg.verify.oracle import check_groups
    from disagg.verify.rounding import Rounding

    return check_groups(folder, groups, device, dtype, Rounding(rounded, rounded, rounded))
