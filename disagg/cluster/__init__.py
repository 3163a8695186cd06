"""The control plane: places, restarts and scales workers. No token or KV page passes here."""
