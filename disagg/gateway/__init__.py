"""The gateway: API servers, tokenization, routing and failover. Imports neither torch nor Ray."""
