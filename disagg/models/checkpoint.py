"""Reads tensors from safetensors files, and accounts for every one of them."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from disagg.common import hub
from disagg.common.errors import ModelError
from disagg.models.weights_digest import AllGather, WeightFile, WeightsDigest, digest_of, one_rank

# Pages that were read count as this process's memory until their file is closed.
_MOST_MAPPED_BYTES = 256 << 20
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Checkpoint:
    """With `all_gather`, the constructor and `digest` are collectives of a worker's ranks.
    There is no digest unless it is `hashed`."""

    def __init__(
        self,
        folder: Path,
        on_progress: Callable[[float], None] | None = None,
        all_gather: AllGather = one_rank,
        *,
        hashed: bool = True,
    ) -> None:
        self._tensors: dict[str, WeightFile] = {}
        for file in map(WeightFile, hub.weight_files(folder)):
            self._tensors |= dict.fromkeys(_open(file).keys(), file)
        self._modules = {module for name in self._tensors for module in _modules_above(name)}
        self._open_files: dict[WeightFile, Any] = {}
        self._mapped_bytes = 0
        self._on_progress = on_progress
        self._read: set[str] = set()
        self._digest = WeightsDigest(self._tensors, all_gather) if hashed else None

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
        self._read.add(name)
        if self._digest:
            self._digest.add(name, tensor.nbytes)
        if self._on_progress:
            self._on_progress(len(self._read) / len(self._tensors))
        return tensor.view(shape)

    def unread(self) -> list[str]:
        """The tensors that this rank has not read; after `digest`, those that no rank has."""
        return sorted(self._tensors.keys() - self._read)

    def digest(self) -> str:
        """Of every tensor that any rank has read. Call it once, when they have all been copied."""
        assert self._digest
        hashes = self._digest.finish()
        self._read.update(hashes)
        return digest_of(hashes)

    def _file_of(self, name: str) -> Any:
        if name not in self._tensors:
            raise ModelError(f"the checkpoint has no tensor {name}")
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open_files, self._mapped_bytes = {}, 0  # a view keeps its own file mapped
        file = self._tensors[name]
        if file not in self._open_files:
            self._open_files[file] = _open(file)
        return self._open_files[file]


def _open(file: WeightFile) -> Any:
    try:
        return safe_open(file.path, "pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {file.path}: {error}") from None
    finally:
        file.check_unchanged()


def _modules_above(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name
