"""The `disagg` command: arguments and printing only."""
