"""`disagg verify`: compares a fleet's log-probabilities with a reference."""
