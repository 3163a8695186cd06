"""Reads tensors from safetensors files, and accounts for every one of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from disagg import hub
from disagg.errors import ModelError

_WINDOWS, _WINDOW_BYTES = 4, 64 << 10


class Checkpoint:
    def __init__(self, folder: Path, on_progress: Callable[[float], None] | None = None) -> None:
        self._tensors: dict[str, Any] = {}  # name -> its open file
        for path in hub.weight_files(folder):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read {path}: {error}") from None
            self._tensors |= dict.fromkeys(file.keys(), file)
        self._on_progress = on_progress
        self._digests: dict[str, bytes] = {}

    def has(self, prefix: str) -> bool:
        """Whether there is a tensor or a module of this name."""
        return prefix in self._tensors or any(n.startswith(prefix + ".") for n in self._tensors)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A view of the file. Axes of length 1 may differ, as they do between publishers."""
        if name not in self._tensors:
            raise ModelError(f"the checkpoint has no tensor {name}")
        tensor = self._tensors[name].get_tensor(name)
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ModelError(f"tensor {name} has shape {list(tensor.shape)}, not {list(shape)}")
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ModelError(f"tensor {name} is {tensor.dtype}, which is not implemented")
        self._digests[name] = _sample_digest(tensor)
        if self._on_progress:
            self._on_progress(len(self._digests) / len(self._tensors))
        return tensor.view(shape)

    def unread(self) -> list[str]:
        return sorted(self._tensors.keys() - self._digests.keys())

    def digest(self) -> str:
        """Tells checkpoints apart by the tensors read, however they are sharded."""
        pieces = (name.encode() + digest for name, digest in sorted(self._digests.items()))
        return xxhash.xxh3_128_hexdigest(b"".join(pieces))


def _sample_digest(tensor: Tensor) -> bytes:
    """All of a small tensor and evenly spaced windows of a large one, so that a rank which loads
    only its share can still compute it."""
    data = tensor.flatten().view(torch.uint8).numpy()
    stride = max(_WINDOW_BYTES, (len(data) - _WINDOW_BYTES) // (_WINDOWS - 1))
    windows = (data[n * stride :][:_WINDOW_BYTES].tobytes() for n in range(_WINDOWS))
    return xxhash.xxh3_128_digest(b"".join(windows))
