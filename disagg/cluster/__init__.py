"""Places and restarts workers. No token and no page passes through Ray."""
