"""The parts of the reply parser: its scanner, and readers of each kind of tool call."""
