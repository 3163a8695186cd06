"""The gateway's servers: gRPC, the OpenAI API, and the status and admin routes."""
