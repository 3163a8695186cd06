"""Offline inference: what `disagg.LLM` takes, runs and returns."""
