"""The front: text, validation, routing. It imports neither torch nor Ray."""
