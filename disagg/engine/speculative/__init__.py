"""Speculative decoding: the proposer and the verifier of draft tokens."""
