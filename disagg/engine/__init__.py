"""The inference engine of both roles: scheduler, model runner and sampler."""
