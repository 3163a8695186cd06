"""`disagg bench`: a serving benchmark for a running gateway."""
