"""Generated from protos/disagg/v1 by `make protos`."""
