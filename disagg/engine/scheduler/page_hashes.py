"""Names a sequence's whole pages by their content."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np


def extend_keys(
    keys: list[bytes], tokens: Sequence[int] | np.ndarray, page_size: int, salt: str, ahead: int = 0
) -> list[bytes]:
    """Adds those that `keys` lacks. Each covers the salt, its page, every token before it, and
    `ahead` tokens after it."""
    known, whole = len(keys), (len(tokens) - ahead) // page_size
    if known < whole:
        content = np.asarray(
            tokens[known * page_size : whole * page_size + ahead], np.uint32
        ).tobytes()
        key = keys[-1] if keys else sha256(b"salt" + sha256(salt.encode()).digest()).digest()
        covered = 4 * (page_size + ahead)
        for start in range(0, len(content) - 4 * ahead, 4 * page_size):
            keys.append(key := sha256(key + content[start : start + covered]).digest())
    return keys
