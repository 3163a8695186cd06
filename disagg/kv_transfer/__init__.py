"""KV transfer: a decode worker pulls a request's KV cache from a prefill worker."""
