"""Moves a request's cache from a prefill worker to the decode worker that pulls it."""
