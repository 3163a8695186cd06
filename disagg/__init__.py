"""Disaggregated inference for models built on KDA and sparse MLA."""

__version__ = "0.1.0"  # as in pyproject.toml
