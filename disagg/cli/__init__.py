"""The disagg command."""
