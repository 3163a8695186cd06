"""Disaggregated inference for models built on KDA and sparse MLA."""
