"""A load generator for a running gateway, and what is made of its measurements."""
