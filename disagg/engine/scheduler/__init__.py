"""Continuous batching with chunked prefill, and the prefix cache. It holds no tensors."""
