"""Measures speed, memory and the cost of quantising. Run each with `python -m`."""
