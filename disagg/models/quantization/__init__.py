"""Quantized checkpoints: config parsing, loading and sharding."""
