"""One engine serves both roles: it schedules, runs the model and samples."""
