"""Engine start-up: weights, memory profiling, KV cache sizing and warm-up."""
