"""The planner of `--dry-run`: which layouts fit some GPUs, and how fast they should be."""
