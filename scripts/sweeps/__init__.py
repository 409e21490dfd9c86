"""Exports many models or operators, and compares each with torch. Run each with `python -m`."""
