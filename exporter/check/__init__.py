"""Compares what was exported with the original, in torch."""
