"""Admission, the worker registry, prefix-aware routing and request failover."""
