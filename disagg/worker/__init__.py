"""The gRPC services around one engine."""
