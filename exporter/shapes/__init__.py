"""Shapes that vary: what the user declares, what torch makes of it, and whether that holds."""
