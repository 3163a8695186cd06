"""Reads tensors from safetensors files, and accounts for every one of them."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from disagg.common import hub
from disagg.common.errors import ModelError

_WINDOWS, _WINDOW_BYTES = 4, 64 << 10
# Pages that were read count as this process's memory until their file is closed.
_MOST_MAPPED_BYTES = 256 << 20
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Checkpoint:
    def __init__(self, folder: Path, on_progress: Callable[[float], None] | None = None) -> None:
        self._tensors: dict[str, Path] = {}
        for path in hub.weight_files(folder):
            self._tensors |= dict.fromkeys(_open(path).keys(), path)
        self._modules = {module for name in self._tensors for module in _modules_above(name)}
        self._open_files: dict[Path, Any] = {}
        self._mapped_bytes = 0
        self._on_progress = on_progress
        self._digests: dict[str, bytes] = {}

    def has(self, prefix: str) -> bool:
        """Whether there is a tensor or a module of this name."""
        return prefix in self._tensors or prefix in self._modules

    def dtype_of(self, name: str) -> torch.dtype:
        return self._file_of(name).get_tensor(name).dtype

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._file_of(name).get_slice(name).get_shape())

    def read(
        self, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype] = FLOATS
    ) -> Tensor:
        """A tensor as a view of the file, so a slice of it reads only that slice. Axes of length 1
        may differ, as they do between publishers."""
        tensor = self._file_of(name).get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ModelError(f"tensor {name} has shape {list(tensor.shape)}, not {list(shape)}")
        if tensor.dtype not in dtypes:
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

    def _file_of(self, name: str) -> Any:
        if name not in self._tensors:
            raise ModelError(f"the checkpoint has no tensor {name}")
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open_files, self._mapped_bytes = {}, 0  # a view keeps its own file mapped
        path = self._tensors[name]
        if path not in self._open_files:
            self._open_files[path] = _open(path)
        return self._open_files[path]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def _modules_above(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _sample_digest(tensor: Tensor) -> bytes:
    """All of a small tensor and evenly spaced windows of a large one, so that a rank which loads
    only its share can still compute it."""
    data = tensor.flatten().view(torch.uint8).numpy()
    stride = max(_WINDOW_BYTES, (len(data) - _WINDOW_BYTES) // (_WINDOWS - 1))
    windows = (data[n * stride :][:_WINDOW_BYTES].tobytes() for n in range(_WINDOWS))
    return xxhash.xxh3_128_digest(b"".join(windows))
