"""Weights in 8 or 4 bits: what a config declares, what a checkpoint holds, and their shares."""
