"""Finds other projects' kernels, to time ours against. docs/kernels.md lists the folder's files."""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch


class Peers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        sys.path.append(str(folder))

    def flash_kda(self) -> Any:
        torch.ops.load_library(self._folder / "_flashkda_C.abi3.so")
        return torch.ops._flashkda_C

    def flash_mla(self) -> Any:
        torch.ops.load_library(self._folder / "_flashmla_C.abi3.so")
        return importlib.import_module("flashmla.flash_mla_interface")

    def deep_gemm(self) -> Any:
        return importlib.import_module("deep_gemm")

    def humming(self) -> Any:
        return importlib.import_module("humming.layer")

    def fla_kda(self) -> Any:
        return importlib.import_module("fla.ops.kda")
