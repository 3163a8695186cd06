"""Content hashes of a sequence's full pages, by which the prefix cache finds them.

They name the disk tier's files, so they are part of that stored format.
"""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np

HASH_BYTES = 32
# A shorter prefix is not worth the round trips of pulling it from a peer.
LEAST_PEER_PAGES = 4


def extend_hashes(
    hashes: list[bytes],
    tokens: Sequence[int] | np.ndarray,
    page_size: int,
    salt: str,
    ahead: int = 0,
) -> list[bytes]:
    """Appends the hashes that are missing. Each covers the salt, its page, every token before it,
    and `ahead` tokens after it."""
    known, whole = len(hashes), (len(tokens) - ahead) // page_size
    if known < whole:
        content = np.asarray(
            tokens[known * page_size : whole * page_size + ahead], np.uint32
        ).tobytes()
        last = hashes[-1] if hashes else sha256(b"salt" + sha256(salt.encode()).digest()).digest()
        covered = 4 * (page_size + ahead)
        for start in range(0, len(content) - 4 * ahead, 4 * page_size):
            hashes.append(last := sha256(last + content[start : start + covered]).digest())
    return hashes


def split_hashes(joined: bytes) -> list[bytes]:
    return [joined[n : n + HASH_BYTES] for n in range(0, len(joined), HASH_BYTES)]


def page_ids(hashes: Sequence[bytes]) -> list[int]:
    """The short form by which gateways know pages. A collision could only misroute a request."""
    return np.frombuffer(b"".join(hashes), "<u8")[:: HASH_BYTES // 8].tolist()
