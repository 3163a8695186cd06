"""Sampling, log-probabilities and the grammar bitmasks of structured output."""
