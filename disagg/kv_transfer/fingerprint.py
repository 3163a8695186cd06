"""What two workers must have in common for one's cache to mean anything to the other."""

from collections.abc import Mapping

import xxhash

from disagg import __version__
from disagg.kv_cache.parts import CacheLayout
from disagg.models.loader import LoadedModel


def fingerprint(loaded: LoadedModel, layout: CacheLayout) -> dict[str, str]:
    """Pool sizes, devices, kernels and the number of ranks may differ, so none is here. The
    cache format names the e4m3 of an 8-bit cache, which differs between GPUs."""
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
    """Empty if they agree."""
    return "; ".join(
        f"{key} is {sender.get(key)} for prefill and {receiver.get(key)} for decode"
        for key in sorted({*sender, *receiver})
        if sender.get(key) != receiver.get(key)
    )
