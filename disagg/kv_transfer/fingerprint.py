"""The fingerprint: what two workers must have in common to exchange KV cache."""

from collections.abc import Mapping

import xxhash

from disagg import __version__
from disagg.kv_cache.parts import CacheLayout
from disagg.models.loader import LoadedModel


def fingerprint(loaded: LoadedModel, layout: CacheLayout) -> dict[str, str]:
    """A worker's fingerprint. Cache sizes, devices, kernels and ranks may differ, so none is in it.
    The cache format names the variant of e4m3, which differs between GPUs."""
    parts = [
        (p.part.name, p.part.shape, str(p.part.dtype), p.part.tokens_per_entry, p.layers)
        for p in layout.parts
    ]
    return {
        "release": __version__,
        "weights": loaded.weights_digest,
        "model config": loaded.config_digest,
        "page size": str(layout.page_size),
        "dtype": str(loaded.model.dtype).removeprefix("torch."),
        "cache format": str(loaded.cache_format),
        "cache layout": xxhash.xxh3_64_hexdigest(repr(parts).encode()),
    }


def differences(sender: Mapping[str, str], receiver: Mapping[str, str]) -> str:
    """Describes how two fingerprints differ; empty if they agree."""
    return "; ".join(
        f"{key} is {sender.get(key)} for prefill and {receiver.get(key)} for decode"
        for key in sorted({*sender, *receiver})
        if sender.get(key) != receiver.get(key)
    )
