"""Prefill and decode workers: the gRPC services around one engine."""
