"""Disaggregated inference for models built on KDA and sparse MLA."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from disagg.llm import LLM, RequestOutput, SamplingParams

__all__ = ["LLM", "RequestOutput", "SamplingParams"]
__version__ = "0.1.0"  # as in pyproject.toml


def __getattr__(name: str) -> object:
    """Imports `disagg.llm`, and with it torch, only when one of its names is used."""
    if name not in __all__:
        raise AttributeError(f"module 'disagg' has no attribute {name!r}")
    from disagg import llm

    return getattr(llm, name)
