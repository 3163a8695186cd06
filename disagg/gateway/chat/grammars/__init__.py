"""Grammars for structured output and forced tool calls."""
