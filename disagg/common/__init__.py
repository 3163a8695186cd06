"""Settings, errors, logging, metrics, gRPC plumbing and credentials, for every process."""
