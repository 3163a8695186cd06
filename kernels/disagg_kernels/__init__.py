"""Tensors in, tensors out: every operation that a model needs, on each backend."""
