"""OpenAI's Responses API, stateless, as a translation to and from the gRPC messages."""
