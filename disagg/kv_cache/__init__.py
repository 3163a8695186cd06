"""The KV cache and recurrent state: their declaration, their memory and its allocators."""
