"""Names a sequence's whole pages by their content, for the prefix caches and for routing."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np


def extend_keys(
    keys: list[bytes], tokens: Sequence[int] | np.ndarray, page_size: int, salt: str
) -> list[bytes]:
    """Adds those that `keys` lacks. Each covers the salt, its page and every token before it."""
    known, whole = len(keys), len(tokens) // page_size
    if known < whole:
        content = np.asarray(tokens[known * page_size : whole * page_size], np.uint32).tobytes()
        key = keys[-1] if keys else sha256(b"salt" + sha256(salt.encode()).digest()).digest()
        for start in range(0, len(content), 4 * page_size):
            keys.append(key := sha256(key + content[start : start + 4 * page_size]).digest())
    return keys
