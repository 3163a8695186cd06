"""The limits that the gateway holds a request to, and by which a worker sizes its sampler."""

MAX_LOGPROBS = MAX_BIASES = 1024
