"""Config, then layers, then weights."""
