"""The OpenAI API, as a translation to and from the gRPC messages."""
